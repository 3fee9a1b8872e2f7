"""What `schedule.py` hands to the compiled loops of `machine.py`.

An *entry* is one kernel value for each of 8 or 16 pairs of inputs. All entries lie in one array, the arena, with
the NTK's a fixed distance after the NNGP's. A *plane* holds the entries of one class of pairs down and one class
across, row by row. A *store* holds all of a value's entries, for a later stage to read.

A *listing* has a row of whole numbers for each pair along an axis. In the array of tables it starts with (where its
rows begin, how many they are) for each class.
"""

from typing import NamedTuple

import numpy as np

#: The codes of the instructions that work on planes. What their listings' rows hold is in brackets.
#: GRAM, NORMALISE and ACTIVATE (p, q); SUM (its taps, in threes); LOAD and STORE (an address); SCALE and ADD (any).
GRAM, SUM, SCALE, ADD, NORMALISE, ACTIVATE, LOAD, STORE = range(8)
#: And of those that work on whole stores.
CLEAR, ATTEND = range(8, 10)

INSTRUCTION = np.dtype(
    [
        ("code", np.int64),
        ("operation", np.int64),  # whose scales it reads
        ("source", np.int64),  # entries of the arena
        ("other", np.int64),
        ("target", np.int64),
        ("down", np.int64),  # listings
        ("across", np.int64),
        ("source_across", np.int64),
        ("taps_down", np.int64),
        ("taps_across", np.int64),
        ("size", np.int64),  # CLEAR's entries, ATTEND's positions
        ("reads_gram", np.int64),  # whether its source is a Gram, which has no NTK
        ("gain", np.float64),  # of a Linear, over its weight
    ]
)
#: Instructions from `first` to `planes` run once, those up to `after` for each plane, and the rest once.
STAGE = np.dtype([(name, np.int64) for name in ("first", "planes", "after", "end", "classes_down", "classes_across")])

#: The ways to evaluate an activation.
ARC_COSINE, STEP, ERF, GELU, SERIES = range(5)
#: Where an operation's scales lie among an input's numbers, and for an activation what they mean.
LAYOUT = np.dtype(
    [
        ("start", np.int64),
        ("per_position", np.int64),  # 0 for a Gram matrix that BLAS makes
        ("form", np.int64),
        ("opposite", np.float64),
        ("kink", np.float64),
        ("terms", np.int64, (2, 2)),  # of a series, over (φ or φ′, even or odd)
        ("is_cut", np.int64, (2,)),  # whether the series of φ, or of φ′, may not have converged
    ],
)


class Code(NamedTuple):
    stages: np.ndarray
    instructions: np.ndarray
    tables: np.ndarray
    #: The entry of each output, or for an output that has positions, of each of its pairs.
    outputs: np.ndarray
    #: In entries: from one row of a plane to the next, and from the NNGP's to the NTK's.
    pitch: int
    to_ntk: int
    kinds: int
    #: A flat network has one entry for a pair, so its planes take this many rows of inputs. Any other takes 1.
    rows_at_once: int


def reserved(pitch: int, rows_at_once: int) -> int:
    """The arena starts with a row of zeros, a row for partial sums, and the bounds on the series' errors."""
    return 2 * pitch + rows_at_once
