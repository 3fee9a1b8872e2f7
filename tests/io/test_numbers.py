"""Every entry point reads users' arrays in the same way."""

import numpy as np
import pandas as pd
import pytest
import torch

import gmdist
from gmdist import GmdistError, Network

ROWS = [[1.0, -2.0], [0.5, 1.0], [3.0, 0.25], [-1.0, -1.5]]


def trained_on(y):
    return gmdist.train_network(Network([2]), ROWS, y, ROWS, ROWS, max_epochs=1).validation_error


READERS = {
    "x1": lambda x: gmdist.nngp_kernel(Network(depth=1), x),
    "x": lambda x: gmdist.mmd_to_gaussian(x).mmd2,
    "y": trained_on,
    "inputs": lambda x: gmdist.sample_module(lambda: torch.nn.Linear(2, 1), 2, inputs=x).output.values,
}


@pytest.mark.parametrize("field", READERS)
def test_any_kind_of_array_gives_the_same_result(field):
    expected = READERS[field](ROWS)
    for form in (pd.DataFrame(ROWS), torch.tensor(ROWS, requires_grad=True), torch.tensor(ROWS).bfloat16()):
        np.testing.assert_allclose(READERS[field](form), expected, rtol=1e-12)


@pytest.mark.parametrize("field", READERS)
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([[1.0, 2.0], [3.0]], "different lengths"),
        (np.ma.masked_less(ROWS, 0), "masked values|is nan"),
        ([["a", "b"], ["c", "d"]], "type <U1|is 'a'"),
        ([torch.ones(2, requires_grad=True)] * 4, "cannot read this list"),
    ],
    ids=["ragged", "masked", "text", "tensors in a list"],
)
def test_bad_arrays_are_refused_with_their_cause(field, value, cause):
    with pytest.raises(GmdistError, match=f"^{field}.*({cause})"):
        READERS[field](value)
