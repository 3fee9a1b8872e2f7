"""The biased squared MMD between binned samples and a Gaussian on the line, for every replicate at once.

MMD² = ∫ |φ̂(t) − φ(t)|² N(t; 0, 1/bandwidth²) dt. The trapezoid rule is exact to rounding when its period
leaves REACH bandwidths between copies of the data. All lengths here are in bin widths.

On standardised samples, n times this is the statistic of Epps and Pulley, "A test for normality based on the empirical
characteristic function", Biometrika 70 (1983).
"""

import math
from typing import NamedTuple

import numpy as np

from gmdist.runtime.jit import kernel
from gmdist.stats.bins import CORE, INVERSE_FACTORIALS, ORDER, Bins, taylor_terms
from gmdist.stats.jackknife import FOLDS, REPLICATES, replicates

#: A Gaussian is zero, to rounding, this many standard deviations out.
REACH = 9.0


class Distance(NamedTuple):
    biased: np.ndarray
    #: The mean of the kernel over all pairs of samples, each with itself included.
    self_similarity: np.ndarray
    counts: np.ndarray


def gaussian_distance(
    bins: Bins, mean: np.ndarray | float, std: np.ndarray | float, bandwidth: np.ndarray | float
) -> Distance:
    mean, std, bandwidth = (np.broadcast_to(value, REPLICATES) for value in (mean, std, bandwidth))
    # A replicate that drops a dominant outlier would need finer bins; such estimates are marked unreliable.
    bandwidth = np.maximum(bandwidth, bandwidth[0] / 2)
    counts = replicates(bins.fold_counts)
    n = np.maximum(counts, 1)
    low = min(bins.positions[0] - 0.5, (mean - REACH * std).min())
    high = max(bins.positions[-1] + 0.5, (mean + REACH * std).max())
    if max(-low, high) <= CORE:
        t, weights = _frequencies(high - low, bandwidth)
        empirical = replicates(bins.core_transform(t)) / n[:, None]
        gaussian = np.exp(np.outer(mean, 1j * t) - np.outer(std, t) ** 2 / 2)
        return Distance(energy(empirical - gaussian, weights), energy(empirical, weights), counts)
    # Too wide for one transform: the samples' own term by segments, and the Gaussian's in closed form.
    similarity = _pair_sums(bins, bandwidth) / n**2
    cross = _gaussian_sums(bins, mean, np.hypot(std, bandwidth)) * bandwidth / np.hypot(std, bandwidth) / n
    return Distance(similarity - 2 * cross + bandwidth / np.hypot(math.sqrt(2) * std, bandwidth), similarity, counts)


def pair_sums(bins: Bins, bandwidth: float) -> np.ndarray:
    """Σ k(xᵢ, xⱼ) over all ordered pairs of each replicate, each sample with itself included."""
    bandwidths = np.full(REPLICATES, bandwidth)
    if max(-bins.positions[0], bins.positions[-1]) > CORE:
        return _pair_sums(bins, bandwidths)
    t, weights = _frequencies(bins.positions[-1] - bins.positions[0] + 1, bandwidths[:1])
    return energy(replicates(bins.core_transform(t)), weights)


def energy(transform: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The quadrature of |transform|² over the last axis."""
    return ((transform.real**2 + transform.imag**2) * weights).sum(axis=-1)


def _frequencies(span: float, bandwidth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Nodes t ≥ 0, and weights over (replicate, t), for data that lie within `span`."""
    step = 2 * math.pi / (span + REACH * bandwidth.max())
    t = np.arange(0, REACH / bandwidth.min(), step)
    weights = np.exp(-(np.outer(bandwidth, t) ** 2) / 2) * (bandwidth[:, None] * step * math.sqrt(2 / math.pi))
    weights[:, 0] /= 2
    return t, weights


def _pair_sums(bins: Bins, bandwidth: np.ndarray) -> np.ndarray:
    """Σ k(xᵢ, xⱼ). Only samples in the same or adjacent segments interact, so empty space costs nothing."""
    length = 2 ** math.ceil(math.log2(REACH * bandwidth.max() + 1))  # a power of two divides exactly
    t, weights = _frequencies(2 * length, bandwidth)
    phases = np.exp(1j * np.outer(np.arange(length + 1), t))
    terms = taylor_terms(t)
    spectrum = np.zeros((REPLICATES, len(t)))
    _add_spectrum(bins.positions, bins.folds, bins.moments, phases, terms.real + terms.imag, spectrum)
    spectrum[1:] += spectrum[0]
    return (spectrum * weights).sum(axis=1)


@kernel
def _segment_energy(here: complex, before: complex) -> float:
    """|here|² + 2 Re(here · conj(before)): the pairs within a segment, and those with the segment before it."""
    return here.real * (here.real + 2 * before.real) + here.imag * (here.imag + 2 * before.imag)


@kernel
def _add_spectrum(
    positions: np.ndarray,
    folds: np.ndarray,
    moments: np.ndarray,
    phases: np.ndarray,
    terms: np.ndarray,
    spectrum: np.ndarray,
) -> None:
    """Row 0 gets the power spectrum of all samples; row 1 + b, its change when fold b is left out."""
    length, nodes = len(phases) - 1, phases.shape[1]
    # The transforms of this segment and of the one before, by row, and which rows have any samples there.
    here, before = np.zeros((FOLDS + 1, nodes), np.complex128), np.zeros((FOLDS + 1, nodes), np.complex128)
    seen, seen_before = np.zeros(FOLDS + 1, np.bool_), np.zeros(FOLDS + 1, np.bool_)
    entry = 0
    while entry < len(positions):
        segment = np.floor(positions[entry] / length)
        while entry < len(positions) and np.floor(positions[entry] / length) == segment:
            row, m = folds[entry] + 1, moments[entry]
            phase = phases[int(positions[entry] - segment * length)]
            seen[0] = seen[row] = True
            for j in range(nodes):
                # Σ exp(i t offset) by its Taylor series, whose even terms are real and whose odd ones are imaginary.
                even = m[0] + m[2] * terms[2, j] + m[4] * terms[4, j] + m[6] * terms[6, j]
                odd = m[1] * terms[1, j] + m[3] * terms[3, j] + m[5] * terms[5, j] + m[7] * terms[7, j]
                value = complex(even, odd) * phase[j]
                here[row, j] += value
                here[0, j] += value
            entry += 1
        adjacent = entry < len(positions) and np.floor(positions[entry] / length) - segment == 1
        for row in range(FOLDS, -1, -1):  # the total comes last, since every fold reads it
            if not (seen[row] or seen_before[row]):
                continue
            for j in range(nodes):
                whole = _segment_energy(here[0, j], before[0, j])
                rest = _segment_energy(here[0, j] - here[row, j], before[0, j] - before[row, j])
                spectrum[row, j] += rest - whole if row else whole
                before[row, j] = here[row, j] * phases[length, j].conjugate() if adjacent else 0
                here[row, j] = 0
            seen_before[row], seen[row] = seen[row] and adjacent, False


def _gaussian_sums(bins: Bins, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Σ exp(−(x − mean)² / 2 scale²) over each replicate's samples."""
    positions, totals = bins.without_folds()
    sums = np.array([_gaussian_sum(positions, totals, *each) for each in zip(mean, scale, strict=True)])
    for fold in range(FOLDS):
        own = bins.folds == fold
        sums[fold + 1] -= _gaussian_sum(bins.positions[own], bins.moments[own], mean[fold + 1], scale[fold + 1])
    return sums


@kernel
def _gaussian_sum(positions: np.ndarray, moments: np.ndarray, mean: float, scale: float) -> float:
    total, inverse = 0.0, 1 / scale
    for entry in range(len(positions)):
        u = (positions[entry] - mean) * inverse
        if abs(u) < REACH + 1:
            previous, derivative = 0.0, math.exp(-u * u / 2)
            for k in range(ORDER):  # Hermite's recurrence
                total += moments[entry, k] * derivative * INVERSE_FACTORIALS[k]
                previous, derivative = derivative, -(u * derivative + k * previous * inverse) * inverse
    return total
