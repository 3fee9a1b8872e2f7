"""Images and labels, as the networks take them."""

import numpy as np

from gmdist.errors import GmdistError


def refuse_masked(**arrays: object) -> None:
    """Conversion to a plain array drops the mask, and the values under it would be taken for data."""
    for name, values in arrays.items():
        if np.ma.is_masked(values):
            raise GmdistError(f"{name}: has masked values; leave out their rows, or fill them in")


def class_targets(labels: np.ndarray, classes: int) -> np.ndarray:
    """0.9 for the right class, and −0.1 for the others."""
    return (labels[:, None] == np.arange(classes)) - 0.1


def standardise_rows(x: np.ndarray) -> np.ndarray:
    """Each image to mean 0 and variance 1, as in arXiv:1711.00165."""
    x = x.astype(np.float64)
    x -= x.mean(axis=1, keepdims=True)
    x /= np.maximum(np.sqrt(np.einsum("ij,ij->i", x, x) / x.shape[1]), 1e-300)[:, None]
    return x
