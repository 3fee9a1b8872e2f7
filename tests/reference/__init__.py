"""Exact and published values. Each file names its source. The store is one that gmdist 0.1.0 wrote."""

from pathlib import Path

import pandas as pd

FOLDER = Path(__file__).parent


def rows(name):
    return list(pd.read_csv(FOLDER / name, comment="#", dtype={"input": str}).itertuples(index=False))
