"""Images and labels, as the networks take them."""

import numpy as np


def class_targets(labels: np.ndarray, classes: int) -> np.ndarray:
    """0.9 for the right class, and −0.1 for the others, as in arXiv:1711.00165."""
    return np.where(labels[:, None] == np.arange(classes), 0.9, -0.1)


def standardise_rows(x: np.ndarray) -> np.ndarray:
    """Each image to mean 0 and variance 1, as in arXiv:1711.00165."""
    x = x.astype(np.float64)
    x -= x.mean(axis=1, keepdims=True)
    x /= np.maximum(np.sqrt(np.einsum("ij,ij->i", x, x) / x.shape[1]), 1e-300)[:, None]
    return x
