"""Bayesian inference with an infinitely wide network, as scikit-learn estimators."""

import logging
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from gmdist.errors import GmdistError, finite_number, whole_number
from gmdist.inference.likelihood import VARIANCES, Prior
from gmdist.inference.model import Model
from gmdist.inference.places import InProcess, Place, on_cluster
from gmdist.inference.posterior import TILE
from gmdist.inference.preprocessing import class_targets, refuse_masked
from gmdist.network import Network
from gmdist.runtime.devices import resolve_device

_log = logging.getLogger("gmdist")


class _NNGP(BaseEstimator):
    """The prior is `Network(depth=..., ...)`, and `noise` is the variance of the targets' noise, in their units.

    Whatever of `weight_variance`, `bias_variance` and `noise` is left out is fitted by the marginal likelihood, with
    the targets' mean and scale. With all three given, the model is exactly that Gaussian process, with mean zero.
    `optimize=True` fits all three, whatever is given. With a Dask `client`, the factor is spread over its workers,
    or over those that have a card if `device` is "cuda".

    After `fit`, the model is y = y_offset_ + y_scale_ · f((x − x_offset_) / x_scale_) plus noise of variance `noise_`,
    where f is the NNGP of `network_`. `jitter_` is how much of `noise_` had to be added for the kernel to factor.
    """

    def __init__(
        self,
        depth: int = 3,
        activation: str | Callable[[Any], Any] = "relu",
        weight_variance: float | None = None,
        bias_variance: float | None = None,
        noise: float | None = None,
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

    def _prior(self) -> Prior:
        variances = {name: getattr(self, name) for name in VARIANCES}
        network = Network(depth=self.depth, activation=self.activation, **variances)
        noise = None if self.noise is None else finite_number("noise", self.noise, allow_zero=True)
        if self.optimize:
            return Prior(network, VARIANCES, None)
        return Prior(network, tuple(name for name in VARIANCES if variances[name] is None), noise)

    def _fit(self, x: np.ndarray, targets: np.ndarray, *, one_scale: bool) -> Self:
        tile = whole_number("tile_size", self.tile_size, 1, 2**15)
        self.__dict__.pop("model_", None)  # an old factor must not sit beside the new one
        if self.client is None:
            place: Place = InProcess(device=resolve_device(self.device))
        else:
            place = on_cluster(self.client, self.device)
        self.model_ = model = Model(self._prior(), x, targets, place, tile, one_scale=one_scale)
        self.network_, self.log_marginal_likelihood_value_ = model.network, model.log_marginal_likelihood
        (self.x_offset_, self.x_scale_), (self.y_offset_, self.y_scale_) = model.x_units, model.y_units
        # Outputs whose units may differ each have their own fitted noise.
        each_its_own = model.prior.noise is None and not one_scale and targets.shape[1] > 1
        self.noise_, self.jitter_ = (each if each_its_own else float(each[0]) for each in (model.noise, model.jitter))
        if model.jitter.any():
            _log.warning("The kernel is singular, so the noise was raised by %s to %s", self.jitter_, self.noise_)
        return self

    def _test_points(self, x: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        refuse_masked(X=x)
        return np.asarray(validate_data(self, x, dtype=np.float64, reset=False))

    def log_marginal_likelihood(self) -> float:
        """Of the training targets, summed over outputs."""
        check_is_fitted(self, "model_")
        return self.log_marginal_likelihood_value_


class NNGPRegressor(MultiOutputMixin, RegressorMixin, _NNGP):
    __doc__ = f"Regression with the NNGP.\n\n    {_NNGP.__doc__}"

    def fit(self, X: Any, y: Any) -> Self:
        refuse_masked(X=X, y=y)
        x, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        self._output_shape = y.shape[1:]
        return self._fit(x, np.asarray(y, np.float64).reshape(len(y), -1), one_scale=False)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², averaged over outputs."""
        refuse_masked(y=y, sample_weight=sample_weight)
        return float(super().score(X, y, sample_weight))

    def _with_noise(self, include_noise: bool | None) -> bool:
        return self.model_.prior.n_fitted > 0 if include_noise is None else bool(include_noise)

    def predict(
        self, X: Any, return_std: bool = False, return_cov: bool = False, *, include_noise: bool | None = None
    ) -> Any:
        """The posterior mean, and on request the standard deviation or covariance.

        Those are of new targets if `include_noise` is true, and of the function if it is false. By default the
        noise is included unless all three of `weight_variance`, `bias_variance` and `noise` were given.
        """
        if return_std and return_cov:
            raise GmdistError("return_cov: cannot be given with return_std; ask for one of them")
        x, with_noise = self._test_points(X), self._with_noise(include_noise)
        mean = self.model_.mean(x).reshape(len(x), *self._output_shape)
        if return_std:
            return mean, self.model_.std(x, with_noise=with_noise).reshape(mean.shape)
        if return_cov:
            covariances = np.empty((len(self.y_scale_), len(x), len(x)))
            for outputs, shared in self.model_.shared_covariances(x, with_noise=with_noise):
                for output in outputs:
                    np.multiply(shared, self.y_scale_[output] ** 2, out=covariances[output])
            return mean, np.moveaxis(covariances, 0, -1).reshape(len(x), *mean.shape)
        return mean

    def sample_y(
        self, X: Any, n_samples: int = 1, random_state: Any = 0, *, include_noise: bool | None = None
    ) -> np.ndarray:
        """Draws from the posterior, over (point, [output,] draw). `include_noise` is as in `predict`."""
        x = self._test_points(X)
        draws = check_random_state(random_state).standard_normal((len(x), len(self.y_scale_), n_samples))
        for outputs, shared in self.model_.shared_covariances(x, with_noise=self._with_noise(include_noise)):
            variances, axes = np.linalg.eigh(shared)
            draws[:, outputs] = np.tensordot(axes * np.sqrt(np.maximum(variances, 0)), draws[:, outputs], 1)
        draws = self.model_.mean(x)[..., None] + draws * self.y_scale_[:, None]
        return np.asarray(draws.reshape(len(x), *self._output_shape, n_samples))


class NNGPClassifier(ClassifierMixin, _NNGP):
    __doc__ = f"Classification as regression on targets of 0.9 and −0.1, as in arXiv:1711.00165.\n\n    {_NNGP.__doc__}"

    def fit(self, X: Any, y: Any) -> Self:
        refuse_masked(X=X, y=y)
        x, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        return self._fit(x, class_targets(labels, len(self.classes_)), one_scale=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        refuse_masked(y=y, sample_weight=sample_weight)
        return float(super().score(X, y, sample_weight))

    def decision_function(self, X: Any) -> np.ndarray:
        """The posterior mean for each class; for two classes, the second's less the first's."""
        x = self._test_points(X)
        means = self.model_.mean(x)
        return means[:, 1] - means[:, 0] if len(self.classes_) == 2 else means

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The labels, and on request the standard deviation of the function, which all classes share."""
        x = self._test_points(X)
        labels = self.classes_[self.model_.mean(x).argmax(axis=1)]
        return (labels, self.model_.std(x, with_noise=False)[:, 0]) if return_std else labels
