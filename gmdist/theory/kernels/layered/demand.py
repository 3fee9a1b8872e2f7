"""Which pairs of positions a result depends on. This is what chooses each network's shortcut.

Working back from `flatten`, only equal positions matter, and an image costs its number of pixels. A pool needs the
offsets within its window, and a stride skips some. Only a global pool and attention need every pair.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from gmdist.errors import GmdistError
from gmdist.theory.kernels.layered.axes import AxisMap, Pairs
from gmdist.theory.kernels.layered.program import Activate, Attend, Linear, Normalise, Operation, Program

#: The pairs along each of the two axes. A kernel is held at every combination of them.
Frame = tuple[Pairs, Pairs]
#: Of a filter or a pool along one axis, over all the pairs that it gives. Its table has this many entries.
MOST_TAPS = 40_000_000


def entries(frame: Frame) -> int:
    return len(frame[0]) * len(frame[1])


def equal_positions(lengths: tuple[int, int]) -> Frame:
    return Pairs(lengths[0], (0,)), Pairs(lengths[1], (0,))


def every_pair(lengths: tuple[int, int]) -> Frame:
    return Pairs.every(lengths[0]), Pairs.every(lengths[1])


def frame_read(operation: Operation, frame: Frame) -> Frame:
    """What an operation reads of its sources to give its result at `frame`."""
    if isinstance(operation, Attend):
        return every_pair(operation.lengths)
    if isinstance(operation, Linear) and operation.maps:
        return _pairs_read(operation.maps[0], frame[0]), _pairs_read(operation.maps[1], frame[1])
    return frame


@lru_cache(maxsize=256)
def _pairs_read(axis_map: AxisMap, new: Pairs) -> Pairs:
    if (terms := len(new) * axis_map.taps) > MOST_TAPS:
        raise GmdistError(
            f"inputs: a kernel over {axis_map.length:,} positions along one axis has {terms:,} terms there, past the "
            f"limit of {MOST_TAPS:,}; shorten the inputs, or end with flatten in place of a global pool"
        )
    offsets = {each for offset in new.offsets for each in axis_map.offsets_read(offset)}
    return Pairs(axis_map.length, tuple(sorted(offsets)))


def _union(one: Pairs, other: Pairs) -> Pairs:
    return one if one == other else Pairs(one.length, tuple(sorted({*one.offsets, *other.offsets})))


def _frames(program: Program, wanted: Iterable[tuple[int, Frame]], *, through_pools: bool = True) -> dict[int, Frame]:
    frames: dict[int, Frame] = {}

    def want(index: int, frame: Frame) -> None:
        down, across = frames.get(index, frame)
        frames[index] = _union(down, frame[0]), _union(across, frame[1])

    for each in wanted:
        want(*each)
    for index, operation in reversed(list(enumerate(program.operations))):
        if index not in frames or (isinstance(operation, Linear) and operation.pools and not through_pools):
            continue
        for source in operation.sources:
            want(source, frame_read(operation, frames[index]))
    return dict(sorted(frames.items()))


@lru_cache(maxsize=64)
def frames_between_inputs(program: Program) -> dict[int, Frame]:
    """For each operation that the outputs depend on, in order."""
    return _frames(program, [(index, program.frame) for index in program.outputs])


def own_frame(operation: Operation) -> Frame | None:
    """What an operation must know of its source's kernel between an input and itself."""
    if isinstance(operation, Attend):
        return every_pair(operation.lengths)
    return equal_positions(operation.lengths) if isinstance(operation, Activate | Normalise) else None


@lru_cache(maxsize=64)
def frames_within_an_input(program: Program, through_pools: bool = True) -> dict[int, Frame]:
    """For each operation that some `own_frame` depends on; without `through_pools`, as if each pool were given."""
    operations = (program.operations[index] for index in frames_between_inputs(program))
    wanted = [(each.sources[0], frame) for each in operations if (frame := own_frame(each))]
    return _frames(program, wanted, through_pools=through_pools)


@lru_cache(maxsize=64)
def up_to(program: Program, index: int, frame: Frame) -> Program:
    """The program whose output is one operation's NNGP, at these pairs."""
    return replace(program, outputs=(index,), kinds=1, frame=frame)
