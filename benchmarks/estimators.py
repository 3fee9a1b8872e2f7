"""`NNGPRegressor()` with nothing given, beside a tuned GaussianProcessRegressor, on five ordinary data sets."""

import time
import warnings

import numpy as np
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gmdist
from benchmarks.timing import duration, header, one_thread, ratio, row


def data_sets():
    wine = datasets.load_wine().data
    return {
        "Diabetes": datasets.load_diabetes(return_X_y=True),
        "Wine's alcohol": (wine[:, 1:], wine[:, 0]),
        "Friedman 1": datasets.make_friedman1(600, noise=1.0, random_state=0),
        "Friedman 2": datasets.make_friedman2(600, noise=125.0, random_state=0),
        "Friedman 3": datasets.make_friedman3(600, noise=0.1, random_state=0),
    }


def tuned_gp(features):
    """Standardised columns and targets; the amplitude, length scale and noise by the marginal likelihood."""
    kernel = ConstantKernel() * RBF(features**0.5) + WhiteKernel(0.1)
    return make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, normalize_y=True))


def cross_validated(model, x, y):
    """R² and the coverage of 95% intervals over five folds, and the CPU time of one."""
    (mean, std), start = np.empty((2, len(y))), time.process_time()
    for train, test in KFold(5, shuffle=True, random_state=0).split(x):
        mean[test], std[test] = model.fit(x[train], y[train]).predict(x[test], return_std=True)
    return r2_score(y, mean), np.mean(abs(y - mean) < 1.96 * std), (time.process_time() - start) / 5


def estimators():
    header("Data", "R²", "The GP's", "Coverage", "The GP's", "CPU time", "The GP's", "Ratio")
    gmdist.NNGPRegressor().fit(np.eye(3), np.arange(3))  # loads the compiled kernels
    with one_thread(), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        for name, (x, y) in data_sets().items():
            models = gmdist.NNGPRegressor(), tuned_gp(x.shape[1])
            r2, coverage, seconds = zip(*(cross_validated(model, x, y) for model in models), strict=True)
            row(
                f"{name}, {len(x)} × {x.shape[1]}",
                *(f"{each:.3f}" for each in r2),
                *(f"{each:.1%}" for each in coverage),
                *map(duration, seconds),
                ratio(seconds[1] / seconds[0]),
            )
