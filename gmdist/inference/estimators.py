"""Bayesian inference with an infinitely wide network, as scikit-learn estimators."""

import logging
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from gmdist.compute import resolve_device
from gmdist.errors import GmdistError, finite_number, whole_number
from gmdist.inference.places import InProcess, OnCluster
from gmdist.inference.posterior import TILE, Posterior
from gmdist.inference.preprocessing import class_targets
from gmdist.network import Network

_log = logging.getLogger("gmdist")


class _NNGP(BaseEstimator):
    """The prior is `Network(depth=..., ...)`, and `noise` is the variance of the targets' noise.

    `optimize=True` first fits the two variances and the noise by the marginal likelihood. With a Dask `client`,
    the factor is spread over its workers. After `fit`, `network_` and `noise_` are what was used, and
    `jitter_` is how much of `noise_` had to be added for the kernel to factor.
    """

    def __init__(
        self,
        depth: int = 3,
        activation: str | Callable[[Any], Any] = "relu",
        weight_variance: float = 2.0,
        bias_variance: float = 0.0,
        noise: float = 1e-10,
        *,
        optimize: bool = False,
        device: str = "cpu",
        client: Any = None,
        tile_size: int = TILE,
    ) -> None:
        self.depth = depth
        self.activation = activation
        self.weight_variance = weight_variance
        self.bias_variance = bias_variance
        self.noise = noise
        self.optimize = optimize
        self.device = device
        self.client = client
        self.tile_size = tile_size

    def __sklearn_clone__(self) -> Self:
        """A client is shared, not copied."""
        return type(self)(**self.get_params(deep=False))

    def _fit(self, x: np.ndarray, targets: np.ndarray) -> Self:
        place = InProcess() if self.client is None else OnCluster(self.client)
        # A cluster's workers have the devices, and the client need not.
        device = resolve_device(self.device) if self.client is None else self.device
        tile = whole_number("tile_size", self.tile_size, 1, 2**15)

        def network(weight_variance: float, bias_variance: float) -> Network:
            return Network(
                depth=self.depth,
                activation=self.activation,
                weight_variance=weight_variance,
                bias_variance=bias_variance,
            )

        def posterior(weight_variance: float, bias_variance: float, noise: float) -> Posterior:
            return Posterior(network(weight_variance, bias_variance), x, targets, noise, place, device, tile)

        network(self.weight_variance, self.bias_variance)
        settings = self.weight_variance, self.bias_variance, finite_number("noise", self.noise, allow_zero=True)
        self.__dict__.pop("posterior_", None)  # an old factor must not sit beside the new one
        if self.optimize:
            settings = _most_likely(posterior, settings, float(np.mean(targets**2)) or 1.0)
        self.posterior_, self.network_ = posterior(*settings), network(*settings[:2])
        self.noise_, self.jitter_ = self.posterior_.noise, self.posterior_.noise - settings[2]
        self.log_marginal_likelihood_value_ = self.posterior_.log_marginal_likelihood
        if self.jitter_:
            _log.warning("The kernel is singular at noise %g, so the noise was raised to %g", settings[2], self.noise_)
        return self

    def _test_points(self, x: Any) -> np.ndarray:
        check_is_fitted(self, "posterior_")
        return np.asarray(validate_data(self, x, dtype=np.float64, reset=False))

    def log_marginal_likelihood(self) -> float:
        """Of the training targets, summed over outputs."""
        check_is_fitted(self, "posterior_")
        return self.log_marginal_likelihood_value_


def _most_likely(
    posterior: Callable[[float, float, float], Posterior], given: tuple[float, float, float], scale: float
) -> tuple[float, float, float]:
    def loss(logs: np.ndarray) -> float:
        try:
            return float(np.arcsinh(-posterior(*np.exp(logs)).log_marginal_likelihood))  # tames wild first steps
        except GmdistError:  # these variances overflow at this depth
            return 1e3

    # The likelihood is flat in the logarithm of a variance near zero, so none starts there.
    start = np.log([given[0], max(given[1], 0.1), max(given[2], 0.05 * scale)])
    bounds = [(start[0] - 14, start[0] + 14), (-18, start[1] + 20), (np.log(1e-10 * scale), start[2] + 6)]
    best = minimize(loss, start, method="L-BFGS-B", bounds=bounds, options={"eps": 1e-5, "ftol": 1e-10, "maxiter": 100})
    weight_variance, bias_variance, noise = map(float, np.exp(best.x))
    unchanged = np.arcsinh(-posterior(*given).log_marginal_likelihood) <= best.fun
    return given if unchanged else (weight_variance, bias_variance, noise)


class NNGPRegressor(MultiOutputMixin, RegressorMixin, _NNGP):
    __doc__ = f"Regression with the NNGP, whose prior mean is zero.\n\n    {_NNGP.__doc__}"

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        self._output_shape = y.shape[1:]
        return self._fit(x, np.asarray(y, np.float64).reshape(len(y), -1))

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The posterior mean, and on request the function's standard deviation or covariance, without noise."""
        if return_std and return_cov:
            raise GmdistError("return_cov: cannot be given with return_std; ask for one of them")
        x = self._test_points(X)
        mean = self.posterior_.mean(x).reshape(len(x), *self._output_shape)
        if not (return_std or return_cov):
            return mean
        spread = np.sqrt(self.posterior_.variance(x)) if return_std else self.posterior_.covariance(x)
        return mean, np.multiply.outer(spread, np.ones(self._output_shape))

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Draws of the function from the posterior, over (point, [output,] draw)."""
        x = self._test_points(X)
        variances, axes = np.linalg.eigh(self.posterior_.covariance(x))
        noise = check_random_state(random_state).standard_normal((len(x), *self._output_shape, n_samples))
        return np.asarray(self.predict(X)[..., None] + np.tensordot(axes * np.sqrt(np.maximum(variances, 0)), noise, 1))


class NNGPClassifier(ClassifierMixin, _NNGP):
    __doc__ = f"Classification as regression on targets of 0.9 and −0.1, as in arXiv:1711.00165.\n\n    {_NNGP.__doc__}"

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        return self._fit(x, class_targets(labels, len(self.classes_)))

    def decision_function(self, X: Any) -> np.ndarray:
        """The posterior mean for each class; for two classes, the second's less the first's."""
        x = self._test_points(X)
        means = self.posterior_.mean(x)
        return means[:, 1] - means[:, 0] if len(self.classes_) == 2 else means

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The labels, and on request the posterior standard deviation, which all classes share."""
        x = self._test_points(X)
        labels = self.classes_[self.posterior_.mean(x).argmax(axis=1)]
        return (labels, np.sqrt(self.posterior_.variance(x))) if return_std else labels
