"""Squared MMDs between mixtures of centred Gaussians, from draws of their covariances and not of their values.

With lengths in bandwidths, the Gaussian kernel's mean between N(0, A) and N(0, B) is det(I + A + B)^(−½). For several
independent copies of each it is raised to that power. The estimates are means over pairs of neighbouring draws.
"""

import math
from typing import NamedTuple

import numpy as np

from gmdist.stats.determinants import invert, log_determinants
from gmdist.stats.jackknife import error_of_a_square
from gmdist.stats.pairs import standard_error

#: With how many of the next draws each is paired. Each pair of the mixture's costs ten times as much.
_PARTNERS, _PARTNERS_FOR_A_MIXTURE = 2, 1
#: In a smaller ring of draws, a pair would come twice.
LEAST_GROUP = 2 * _PARTNERS + 1
#: A pair's term is a difference of similarities, and is known to this share of them.
_ROUNDING = 1e-14


class _Controls(NamedTuple):
    #: For each pair, as the terms are laid out; and each draw's mean of the same over all the other draws.
    of_pairs: np.ndarray
    with_all: np.ndarray
    #: For each draw, with mean zero.
    of_draws: np.ndarray


class PairSums(NamedTuple):
    """Sums of products: for each pair, among 1, its term and its control; and for each draw, among the means of those
    over its pairs and a control of its own."""

    of_draws: np.ndarray
    of_pairs: np.ndarray
    #: Roughly, the sum over pairs of the kernel's mean between their two Gaussians.
    similarity: float

    @classmethod
    def of(cls, terms: np.ndarray, similarity: float, controls: _Controls | None = None) -> "PairSums":
        """Row s of `terms` pairs each draw with the one s + 1 places on, around a ring."""

        def by_draw(values: np.ndarray) -> np.ndarray:
            return np.mean([*values, *(np.roll(row, step) for step, row in enumerate(values, 1))], axis=0)

        ones = np.ones(terms.shape[1])
        of_pairs, with_all, of_draws = controls or (np.zeros_like(terms), 0 * ones, 0 * ones)
        draws = np.array([ones, by_draw(terms), by_draw(of_pairs) - with_all, of_draws])
        pairs = np.array([np.ones(terms.size), terms.ravel(), of_pairs.ravel()])
        return cls(draws @ draws.T, pairs @ pairs.T, similarity * terms.size)

    def estimate(self) -> tuple[float, float]:
        """With its standard error. The controls are weighted so that the least noise is left."""
        (means, of_draws), (_, of_pairs) = (_means_and_covariance(each) for each in self[:2])
        mix, draws, pairs = np.array([1.0, 0, 0]), self.of_draws[0, 0], self.of_pairs[0, 0]
        if of_draws[1, 1] > 0:
            mix[1] = -min(max(of_draws[0, 1] / of_draws[1, 1], 0), 1)
        if of_draws[2, 2] > 0:
            mix[2] = -(mix @ of_draws[2]) / of_draws[2, 2]
        # A draw is on both sides of the pairs, so it moves their mean twice as much as it moves a mean over draws.
        value, pair_noise = float(means @ (mix * [1, 1, 2])), max(mix[:2] @ of_pairs @ mix[:2], 0) / pairs
        se = error_of_a_square(value, standard_error(4 * (mix @ of_draws @ mix) / draws, pair_noise))
        return value, max(se, _ROUNDING * self.similarity / pairs)


NO_PAIRS = PairSums(np.zeros((4, 4)), np.zeros((3, 3)), 0.0)


def _means_and_covariance(products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    means = products[0, 1:] / products[0, 0]
    return means, products[1:, 1:] / products[0, 0] - np.outer(means, means)


def to_a_gaussian(
    covariances: np.ndarray, target: np.ndarray, copies: int, mean_diagonal: np.ndarray | None = None
) -> PairSums:
    """From the mixture over `covariances` to N(0, target).

    Near the target, a pair's term is about a product of the two draws' deviations, whose mean is far smaller than its
    noise. The mean of that product over all pairs takes linear time, so it serves as a control.
    The diagonal serves as another, if its true mean is given.
    """
    power, count = copies / 2, len(covariances)
    scales, axes = np.linalg.eigh(2 * target)
    scales = np.maximum(scales, 0)
    both_fixed = math.exp(-power * np.log1p(scales).sum())
    one_fixed = np.exp(-power * log_determinants(covariances + target))
    whiten = axes / np.sqrt(1 + scales)
    deviations = whiten.T @ (covariances - target) @ whiten
    # The mixed second derivative of det(I + A + B)^(−p) is p² tr A tr B + p tr AB.
    features = np.c_[math.sqrt(power) * np.einsum("nii->n", deviations), deviations.reshape(count, -1)]
    features = np.clip(features, -1e30, 1e30, out=features)
    terms, controls, weight = [], [], power * both_fixed
    for step in range(1, _PARTNERS + 1):
        together = np.exp(-power * log_determinants(covariances + np.roll(covariances, -step, axis=0)))
        terms.append(together - one_fixed - np.roll(one_fixed, -step) + both_fixed)
        controls.append(weight * np.einsum("nf,nf->n", features, np.roll(features, -step, axis=0)))
    with_others = features @ features.sum(axis=0) - np.einsum("nf,nf->n", features, features)
    sizes = (
        np.zeros(count)
        if mean_diagonal is None
        else np.einsum("nii->ni", covariances) @ (1 / mean_diagonal) - len(target)
    )
    return PairSums.of(
        np.array(terms), both_fixed, _Controls(np.array(controls), weight * with_others / (count - 1), sizes)
    )


def to_a_mixture(covariances: np.ndarray, targets: np.ndarray, deviations: np.ndarray, copies: int) -> PairSums:
    """From the mixture over `covariances` to that over `targets`, which are drawn with them.

    Each deviation must have mean zero given its target. The target's Gaussian is moved along it to first order, which
    changes no mean. If it is the covariance less the target, that cancels the first order of the noise.
    """
    power = copies / 2
    next_covariances, next_targets, next_deviations = (
        np.roll(each, -_PARTNERS_FOR_A_MIXTURE, axis=0) for each in (covariances, targets, deviations)
    )
    terms = np.exp(-power * log_determinants(covariances + next_covariances))
    for inverses, along in ((covariances + next_targets, next_deviations), (next_covariances + targets, deviations)):
        terms -= np.exp(-power * invert(inverses)) * (1 - power * np.einsum("nij,nij->n", inverses, along))
    inverses = targets + next_targets
    both, first, second = np.exp(-power * invert(inverses)), inverses @ deviations, inverses @ next_deviations
    moves = [1 - power * np.einsum("nii->n", each) for each in (first, second)]
    terms += both * (moves[0] * moves[1] + power * np.einsum("nij,nji->n", first, second))
    return PairSums.of(terms[None], both.mean())
