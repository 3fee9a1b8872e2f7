"""Outputs that a user has changed are not taken for the network's own."""

import numpy as np
import pytest

import gmdist
from gmdist import GmdistError, Network


@pytest.fixture(scope="module")
def draws():
    return gmdist.sample(Network((64, 64), outputs=4, bias_variance=0.1), 5000)


CHANGES = {
    "the largest": lambda draws: draws.max("unit"),
    "the mean": lambda draws: draws.mean("unit"),
    "squared": lambda draws: draws.isel(unit=0).assign(output=lambda each: each.output**2),
    "squashed": lambda draws: draws.isel(unit=0).assign(output=lambda each: np.tanh(each.output)),
    "selected": lambda draws: draws.isel(unit=0, sample=draws.output.values[:, 0, 0] > 0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_outputs_get_their_own_statistics(change, draws):
    changed = CHANGES[change](draws)
    stats = gmdist.summarize(changed)
    assert stats.mmd2.item() == pytest.approx(gmdist.mmd_to_gaussian(changed.output.values[:, 0]).mmd2)
    assert "excess_kurtosis_exact" not in stats
    assert "has been changed" in stats.note.item()
    with pytest.raises(GmdistError, match="has been changed"):
        gmdist.limit_mixture(changed)


def test_a_selection_by_index_is_still_the_networks(draws):
    assert "mmd2_mixture" in gmdist.summarize(draws.isel(unit=2, drop=True).isel(sample=slice(5, None, 3)))
