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
from gmdist.inference.gram import TILE
from gmdist.inference.likelihood import VARIANCES, Prior
from gmdist.inference.model import Model
from gmdist.inference.places import InProcess, Place, on_cluster
from gmdist.inference.preprocessing import class_targets
from gmdist.io.numbers import refuse_masked
from gmdist.network import Network
from gmdist.runtime.devices import resolve_device
from gmdist.theory.kernels.kernel import Kernel

_log = logging.getLogger("gmdist")


#: The part of their docstrings that the two estimators share.
_SHARED_DOC = """Whatever of `weight_variance`, `bias_variance` and `noise` is left out is fitted by the marginal
    likelihood, with the targets' mean and scale. With all three given, the model is exactly that Gaussian process,
    with mean zero. After `fit`, it is y = y_offset_ + y_scale_ · f((x − x_offset_) / x_scale_) plus noise, where f is
    the NNGP of `network_`.

    Parameters
    ----------
    depth : int, default 3
        The number of hidden layers.
    activation : str or callable, default "relu"
        As for `Network`.
    weight_variance, bias_variance : float, optional
        As for `Network`.
    noise : float, optional
        The variance of the targets' noise, in their units.
    optimize : bool, default False
        Whether to fit those three even if they are given.
    device : str, default "cpu"
        Where the kernel is made and factored: "cpu", "cuda" or "auto".
    client : distributed.Client, optional
        The factor is spread over its workers, or over those that have a card if `device` is "cuda".
    tile_size : int, default 2048
        The side of the tiles in which the kernel is held.

    Attributes
    ----------
    network_ : Network
        The prior, with the variances that were given or fitted.
    noise_ : float or numpy.ndarray
        The variance of the noise. A regressor that fits it to several outputs has one for each.
    jitter_ : float or numpy.ndarray
        How much of `noise_` had to be added for the kernel to factor.
    x_offset_, x_scale_, y_offset_, y_scale_ : numpy.ndarray
        The units of each column, as in the formula above."""


class _NNGP(BaseEstimator):
    """The settings, and the fit, that the regressor and the classifier share."""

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
            return Prior(Kernel(network), VARIANCES, None)
        return Prior(Kernel(network), tuple(name for name in VARIANCES if variances[name] is None), noise)

    def _fit(self, x: np.ndarray, targets: np.ndarray, *, one_scale: bool) -> Self:
        tile = whole_number("tile_size", self.tile_size, 1, 2**15)
        self.__dict__.pop("model_", None)  # an old factor must not sit beside the new one
        if self.client is None:
            place: Place = InProcess(device=resolve_device(self.device))
        else:
            place = on_cluster(self.client, self.device)
        model = Model(self._prior(), x, targets, place, tile, one_scale=one_scale)
        self.model_, self.network_ = model, model.network
        self.log_marginal_likelihood_value_ = model.log_marginal_likelihood
        self.x_offset_, self.x_scale_ = model.x_units
        self.y_offset_, self.y_scale_ = model.y_units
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
        """The log density of the training targets under the model.

        Returns
        -------
        float
            Summed over outputs.

        Examples
        --------
        >>> import gmdist
        >>> model = gmdist.NNGPRegressor(weight_variance=2, bias_variance=1, noise=1e-6)
        >>> model = model.fit([[0], [1], [2]], [0, 1, 4])
        >>> model.log_marginal_likelihood() < 0
        True
        """
        check_is_fitted(self, "model_")
        return self.log_marginal_likelihood_value_


class NNGPRegressor(MultiOutputMixin, RegressorMixin, _NNGP):
    __doc__ = f"""Regression with the NNGP: the exact posterior of an infinitely wide network.

    {_SHARED_DOC}

    Examples
    --------
    >>> import gmdist, numpy as np
    >>> x = np.random.default_rng(0).normal(size=(60, 2))
    >>> y = np.sin(x[:, 0])
    >>> gmdist.NNGPRegressor(depth=2).fit(x[:50], y[:50]).score(x[50:], y[50:]) > 0.9
    True
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the settings that were left out, and condition on the data.

        Parameters
        ----------
        X : array_like of shape (rows, features)
        y : array_like of shape (rows,) or (rows, outputs)

        Returns
        -------
        NNGPRegressor
            Itself.

        Examples
        --------
        >>> import gmdist
        >>> gmdist.NNGPRegressor(noise=0.01).fit([[0], [1], [2]], [0, 1, 4]).noise_
        0.01
        """
        refuse_masked(X=X, y=y)
        x, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        self._output_shape = y.shape[1:]
        return self._fit(x, np.asarray(y, np.float64).reshape(len(y), -1), one_scale=False)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """How well the posterior mean predicts these targets.

        Parameters
        ----------
        X : array_like of shape (rows, features)
        y : array_like of shape (rows,) or (rows, outputs)
        sample_weight : array_like of shape (rows,), optional

        Returns
        -------
        float
            R², averaged over outputs.

        Examples
        --------
        >>> import gmdist
        >>> model = gmdist.NNGPRegressor(weight_variance=2, bias_variance=1, noise=1e-6)
        >>> model = model.fit([[0], [1], [2]], [0, 1, 4])
        >>> round(model.score([[0], [2]], [0, 4]), 3)
        1.0
        """
        refuse_masked(y=y, sample_weight=sample_weight)
        return float(super().score(X, y, sample_weight))

    def _with_noise(self, include_noise: bool | None) -> bool:
        return self.model_.prior.n_fitted > 0 if include_noise is None else bool(include_noise)

    def predict(
        self, X: Any, return_std: bool = False, return_cov: bool = False, *, include_noise: bool | None = None
    ) -> Any:
        """The posterior mean, and on request the standard deviation or covariance.

        Parameters
        ----------
        X : array_like of shape (rows, features)
        return_std, return_cov : bool, default False
            At most one of them may be true.
        include_noise : bool, optional
            Whether the spread is that of new targets, or of the function alone. By default the noise is included
            unless all three of `weight_variance`, `bias_variance` and `noise` were given.

        Returns
        -------
        mean : numpy.ndarray of shape (rows,) or (rows, outputs)
        std : numpy.ndarray of the same shape
            Only with `return_std`.
        cov : numpy.ndarray of shape (rows, rows) or (rows, rows, outputs)
            Only with `return_cov`.

        Examples
        --------
        >>> import gmdist
        >>> model = gmdist.NNGPRegressor(weight_variance=2, bias_variance=1, noise=1e-6)
        >>> model = model.fit([[0], [1], [2]], [0, 1, 4])
        >>> mean, std = model.predict([[1], [2]], return_std=True)
        >>> mean.round(2), std.round(2)
        (array([1., 4.]), array([0., 0.]))
        """
        if return_std and return_cov:
            raise GmdistError("return_cov: cannot be given with return_std; ask for one of them")
        x, with_noise = self._test_points(X), self._with_noise(include_noise)
        mean = self.model_.mean(x).reshape(len(x), *self._output_shape)
        if return_std:
            return mean, self.model_.std(x, with_noise=with_noise).reshape(mean.shape)
        if return_cov:
            covariances = np.empty((len(self.y_scale_), len(x), len(x)))
            for outputs, shared in self.model_.mean_and_covariances(x, with_noise=with_noise)[1]:
                for output in outputs:
                    np.multiply(shared, self.y_scale_[output] ** 2, out=covariances[output])
            return mean, np.moveaxis(covariances, 0, -1).reshape(len(x), *mean.shape)
        return mean

    def sample_y(
        self, X: Any, n_samples: int = 1, random_state: Any = 0, *, include_noise: bool | None = None
    ) -> np.ndarray:
        """Draws from the posterior.

        Parameters
        ----------
        X : array_like of shape (rows, features)
        n_samples : int, default 1
        random_state : int, numpy.random.RandomState or None, default 0
        include_noise : bool, optional
            As for `predict`.

        Returns
        -------
        numpy.ndarray of shape (rows, n_samples) or (rows, outputs, n_samples)

        Examples
        --------
        >>> import gmdist
        >>> model = gmdist.NNGPRegressor(weight_variance=2, bias_variance=1, noise=1e-6)
        >>> model = model.fit([[0], [1], [2]], [0, 1, 4])
        >>> model.sample_y([[0.5], [1.5]], n_samples=5).shape
        (2, 5)
        """
        x = self._test_points(X)
        draws = check_random_state(random_state).standard_normal((len(x), len(self.y_scale_), n_samples))
        for outputs, shared in self.model_.mean_and_covariances(x, with_noise=self._with_noise(include_noise))[1]:
            variances, axes = np.linalg.eigh(shared)
            draws[:, outputs] = np.tensordot(axes * np.sqrt(np.maximum(variances, 0)), draws[:, outputs], 1)
        draws = self.model_.mean(x)[..., None] + draws * self.y_scale_[:, None]
        return np.asarray(draws.reshape(len(x), *self._output_shape, n_samples))


class NNGPClassifier(ClassifierMixin, _NNGP):
    __doc__ = f"""Classification as NNGP regression on targets of 0.9 and −0.1, as in arXiv:1711.00165.

    {_SHARED_DOC}
    classes_ : numpy.ndarray
        The labels, sorted.

    Examples
    --------
    >>> import gmdist
    >>> digits = gmdist.load_dataset("digits")
    >>> x, y = digits.x_train, digits.y_train
    >>> gmdist.NNGPClassifier().fit(x[:100], y[:100]).score(x[100:200], y[100:200]) > 0.8
    True
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the settings that were left out, and condition on the data.

        Parameters
        ----------
        X : array_like of shape (rows, features)
        y : array_like of shape (rows,)
            The labels.

        Returns
        -------
        NNGPClassifier
            Itself.

        Examples
        --------
        >>> import gmdist
        >>> gmdist.NNGPClassifier().fit([[-2], [-1], [1], [2]], ["low", "low", "high", "high"]).classes_.tolist()
        ['high', 'low']
        """
        refuse_masked(X=X, y=y)
        x, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        return self._fit(x, class_targets(labels, len(self.classes_)), one_scale=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """How well it predicts these labels.

        Parameters
        ----------
        X : array_like of shape (rows, features)
        y : array_like of shape (rows,)
        sample_weight : array_like of shape (rows,), optional

        Returns
        -------
        float
            The accuracy.

        Examples
        --------
        >>> import gmdist
        >>> model = gmdist.NNGPClassifier(weight_variance=2, bias_variance=1, noise=1e-6)
        >>> model = model.fit([[-2], [-1], [1], [2]], ["low", "low", "high", "high"])
        >>> model.score([[-1.5], [1.5]], ["low", "low"])
        0.5
        """
        refuse_masked(y=y, sample_weight=sample_weight)
        return float(super().score(X, y, sample_weight))

    def decision_function(self, X: Any) -> np.ndarray:
        """The posterior mean of each class's target.

        Parameters
        ----------
        X : array_like of shape (rows, features)

        Returns
        -------
        numpy.ndarray of shape (rows, classes)
            For two classes it has the shape (rows,), and is the second's less the first's.

        Examples
        --------
        >>> import gmdist
        >>> model = gmdist.NNGPClassifier(weight_variance=2, bias_variance=1, noise=1e-6)
        >>> model = model.fit([[-2], [-1], [1], [2]], ["low", "low", "high", "high"])
        >>> model.decision_function([[-1], [1]]).round(2)
        array([ 1., -1.])
        """
        x = self._test_points(X)
        means = self.model_.mean(x)
        return means[:, 1] - means[:, 0] if len(self.classes_) == 2 else means

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The class with the largest posterior mean.

        Parameters
        ----------
        X : array_like of shape (rows, features)
        return_std : bool, default False

        Returns
        -------
        labels : numpy.ndarray of shape (rows,)
        std : numpy.ndarray of shape (rows,)
            Only with `return_std`. It is the standard deviation of the function, which all classes share.

        Examples
        --------
        >>> import gmdist
        >>> model = gmdist.NNGPClassifier(weight_variance=2, bias_variance=1, noise=1e-6)
        >>> model = model.fit([[-2], [-1], [1], [2]], ["low", "low", "high", "high"])
        >>> model.predict([[-1.5], [1.5]]).tolist()
        ['low', 'high']
        """
        x = self._test_points(X)
        labels = self.classes_[self.model_.mean(x).argmax(axis=1)]
        return (labels, self.model_.std(x, with_noise=False)[:, 0]) if return_std else labels
