"""Whether a number of draws sees enough of a network's tail, judged without looking at those draws."""

from gmdist.sampling.ensemble import Ensemble
from gmdist.theory.tails import Verdicts, verdicts


def tail_verdicts(ensemble: Ensemble, n: int) -> list[Verdicts] | None:
    """One for each input, or None if only the sample can tell."""
    if (chain := ensemble.network.chain) is None:
        return None
    rows = ensemble.inputs.rows
    return [verdicts(chain.finite(), row, n, by_layer=ensemble.by_layer) for row in ([None] if rows is None else rows)]
