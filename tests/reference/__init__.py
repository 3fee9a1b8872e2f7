"""Exact and published values. Each file names its source. The stores are by earlier releases; see released.py."""

from pathlib import Path

import pandas as pd

FOLDER = Path(__file__).parent


def rows(name):
    return list(pd.read_csv(FOLDER / name, comment="#", dtype={"input": str}).itertuples(index=False))
