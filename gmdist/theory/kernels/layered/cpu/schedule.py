"""A program as instructions that keep their values in cache.

A convolution mixes only pairs of positions with the same offset. So each class of offsets is a small plane that goes
through a whole *stage* of layers alone. A pool or attention mixes the classes, and so ends a stage.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from gmdist.theory.kernels.layered.axes import Slide
from gmdist.theory.kernels.layered.cpu import instructions as codes
from gmdist.theory.kernels.layered.cpu.classes import in_classes
from gmdist.theory.kernels.layered.cpu.listings import Addresses, Line, Listings
from gmdist.theory.kernels.layered.demand import Frame, entries, equal_positions, frame_read, frames_between_inputs
from gmdist.theory.kernels.layered.program import Activate, Add, Attend, Gram, Linear, Normalise, Operation, Program

_POINTWISE = {
    Gram: codes.GRAM,
    Linear: codes.SCALE,
    Add: codes.ADD,
    Normalise: codes.NORMALISE,
    Activate: codes.ACTIVATE,
}
#: Of the instructions that copy, and so have no scales.
_NO_OPERATION = -1


@dataclass(frozen=True)
class _Plane:
    """A value as one stage holds it: made by its operation, loaded from its store, or cut from another plane."""

    index: int
    frame: Frame
    #: Other planes of the stage, by their order.
    sources: tuple[int, ...] = ()
    is_made: bool = False


@dataclass(frozen=True)
class _Store:
    start: int
    size: int
    addresses: tuple[Addresses, Addresses]


class _Space:
    """Hands out ranges of entries, and uses again those that are given back."""

    def __init__(self, start: int) -> None:
        self.end = start
        self._free: dict[int, list[int]] = defaultdict(list)

    def take(self, size: int) -> int:
        if self._free[size]:
            return self._free[size].pop()
        self.end += size
        return self.end - size

    def give_back(self, start: int, size: int) -> None:
        self._free[size].append(start)


def _ends_a_stage(operation: Operation) -> bool:
    return isinstance(operation, Attend) or (isinstance(operation, Linear) and operation.pools)


class _Scheduler:
    def __init__(self, program: Program, rows_at_once: int) -> None:
        self._program, self._operations, self._frames = program, program.operations, frames_between_inputs(program)
        self._rows_at_once = rows_at_once
        if rows_at_once > 1:  # the rows of inputs take the place of the positions down
            self._frames = dict.fromkeys(self._frames, equal_positions((rows_at_once, 1)))
        #: For each operation, the stage in which it runs.
        self._stage: dict[int, int] = {}
        self._in_stage: dict[int, list[int]] = defaultdict(list)
        #: For each value that needs a store, the last stage that reads it.
        self._kept_until: dict[int, float] = dict.fromkeys(program.outputs, np.inf)
        self._assign_stages()
        self._listings, self._stores = Listings(), dict[int, _Store]()
        self._instructions: list[dict[str, Any]] = []
        self._stages: list[tuple[int, ...]] = []

    def _assign_stages(self) -> None:
        for index in self._frames:
            sources = self._operations[index].sources
            ready = {source: self._stage[source] + _ends_a_stage(self._operations[source]) for source in sources}
            stage = self._stage[index] = max(ready.values(), default=0)
            self._in_stage[stage].append(index)
            for source in sources:
                if self._stage[source] < stage:
                    self._kept_until[source] = max(self._kept_until.get(source, 0), stage)

    def code(self) -> codes.Code:
        planes = [self._planes(stage) for stage in range(len(self._in_stage))]
        lines = [self._lines(each) for each in planes]
        height, width = (max(each[axis].counts.max() for stage in lines for each in stage) for axis in (0, 1))
        pitch = int(width) | 1  # an odd one, or rows would share the cache's sets
        self._plane_size, self._space = int(height) * pitch, _Space(codes.reserved(pitch, self._rows_at_once))
        for stage, (its_planes, its_lines) in enumerate(zip(planes, lines, strict=True)):
            self._write_stage(stage, its_planes, its_lines)
        instructions = np.zeros(len(self._instructions), codes.INSTRUCTION)
        for name in codes.INSTRUCTION.names or ():
            instructions[name] = [each.get(name, 0) for each in self._instructions]
        stores = (self._stores[index] for index in self._program.outputs)
        outputs = np.concatenate([each.start + np.arange(each.size // self._rows_at_once) for each in stores])
        stages, tables, to_ntk = np.array(self._stages, codes.STAGE), self._listings.joined(), self._space.end | 1
        return codes.Code(stages, instructions, tables, outputs, pitch, to_ntk, self._program.kinds, self._rows_at_once)

    def _planes(self, stage: int) -> list[_Plane]:
        """In order. A pool or attention has one too, which only names its source."""
        planes: list[_Plane] = []
        held: dict[tuple[int, Frame], int] = {}

        def plane_of(index: int, frame: Frame) -> int:
            if (index, frame) not in held:
                is_here = self._stage[index] == stage
                planes.append(_Plane(index, frame, (held[index, self._frames[index]],) if is_here else ()))
                held[index, frame] = len(planes) - 1
            return held[index, frame]

        for index in self._in_stage[stage]:
            operation, frame = self._operations[index], self._frames[index]
            sources = tuple(plane_of(source, frame_read(operation, frame)) for source in operation.sources)
            held[index, frame] = len(planes)
            planes.append(_Plane(index, planes[sources[0]].frame if _ends_a_stage(operation) else frame, sources, True))
        return planes

    def _slides(self, plane: _Plane) -> tuple[Any, Any]:
        """The maps from its source's pairs to its own, or None for each axis where they are the same pairs."""
        operation = self._operations[plane.index]
        if plane.is_made and isinstance(operation, Linear) and operation.maps and not operation.pools:
            return operation.maps
        return None, None

    def _lines(self, planes: list[_Plane]) -> list[tuple[Line, Line]]:
        by_axis = []
        for axis in (0, 1):
            values = {order: plane.frame[axis] for order, plane in enumerate(planes)}
            links = [
                (order, source, self._slides(plane)[axis])
                for order, plane in enumerate(planes)
                for source in plane.sources
            ]
            by_axis.append([_line(values[order].length, each) for order, each in in_classes(values, links).items()])
        return list(zip(*by_axis, strict=True))

    def _write_stage(self, stage: int, planes: list[_Plane], lines: list[tuple[Line, Line]]) -> None:
        first, made = len(self._instructions), [plane.index for plane in planes if plane.is_made]
        for index in made:
            if index in self._kept_until or _ends_a_stage(self._operations[index]):
                store = self._stores[index] = self._new_store(index)
                self._write(codes.CLEAR, target=store.start, size=store.size)
        first_of_planes = len(self._instructions)
        last_uses = {source: order for order, plane in enumerate(planes) for source in plane.sources}
        starts: dict[int, int] = {}
        for order, plane in enumerate(planes):
            finished = [starts[source] for source in set(plane.sources) if last_uses[source] == order]
            # An operation on each entry alone may overwrite its source, which is then still in cache.
            if finished and plane.is_made and self._slides(plane) == (None, None) and not self._pools(plane):
                starts[order] = finished.pop()
            else:
                starts[order] = self._space.take(self._plane_size)
            sources = [(starts[source], lines[source]) for source in plane.sources]
            self._write_plane(plane, starts[order], lines[order], sources)
            for start in finished + ([] if order in last_uses else [starts[order]]):
                self._space.give_back(start, self._plane_size)
        after = len(self._instructions)
        for index in made:
            if isinstance(self._operations[index], Attend):
                self._write_attention(index)
        for index in [index for index in self._stores if self._kept_until[index] == stage]:
            store = self._stores.pop(index)
            self._space.give_back(store.start, store.size)
        classes = (len(line.classes) for line in lines[0])
        self._stages.append((first, first_of_planes, after, len(self._instructions), *classes))

    def _pools(self, plane: _Plane) -> bool:
        operation = self._operations[plane.index]
        return isinstance(operation, Linear) and operation.pools

    def _new_store(self, index: int) -> _Store:
        operation, (down, across) = self._operations[index], self._frames[index]
        if isinstance(operation, Attend):  # a matrix over (position, position)
            width, places = operation.lengths[1], operation.places
            size, addresses = places**2, (Addresses(None, width * places, width), Addresses(None, places, 1))
        else:
            size, addresses = entries((down, across)), (Addresses(down, len(across)), Addresses(across, 1))
        return _Store(self._space.take(size), size, addresses)

    def _write(self, code: int, **fields: Any) -> None:
        self._instructions.append({"code": code, "operation": _NO_OPERATION, **fields})

    def _write_plane(
        self, plane: _Plane, target: int, lines: tuple[Line, Line], sources: list[tuple[int, tuple[Line, Line]]]
    ) -> None:
        operation, store = self._operations[plane.index], self._stores.get(plane.index)
        if not plane.is_made and not sources:
            assert store is not None
            self._write(codes.LOAD, source=store.start, target=target, **self._addresses(lines, store))
            return
        fields: dict[str, Any] = {"operation": plane.index if plane.is_made else _NO_OPERATION, "target": target}
        fields |= dict(zip(("source", "other"), (start for start, _ in sources), strict=False))
        if plane.is_made and isinstance(operation, Linear):
            fields["gain"] = operation.gain / operation.weight
        if plane.is_made and self._pools(plane):
            self._write_pool(plane.index, lines, fields)
            return
        if not plane.is_made or self._slides(plane) != (None, None):
            old_lines = sources[0][1]
            maps = [each or Slide(line.length) for each, line in zip(self._slides(plane), lines, strict=True)]
            self._write_sum([*map(self._listings.slide, maps, lines, old_lines)], old_lines[1], fields)
        elif isinstance(operation, Attend):
            target = fields["source"]  # which is stored as it is, and mixed once it is whole
        else:
            stride_down = lines[1].length if self._rows_at_once == 1 else 0
            down, across = self._listings.positions(lines[0], stride_down), self._listings.positions(lines[1], 1)
            self._write(_POINTWISE[type(operation)], down=down, across=across, **fields)
        if plane.is_made and store is not None:
            self._write(codes.STORE, source=target, target=store.start, **self._addresses(lines, store))

    def _addresses(self, lines: tuple[Line, Line], store: _Store) -> dict[str, int]:
        down, across = map(self._listings.addresses, lines, store.addresses)
        return {"down": down, "across": across}

    def _write_sum(self, listed: list[tuple[int, ...]], old_across: Line, fields: dict[str, Any]) -> None:
        (down, taps_down, *_), (across, taps_across, *_) = listed
        fields |= {"taps_down": taps_down, "taps_across": taps_across}
        self._write(
            codes.SUM, down=down, across=across, source_across=self._listings.positions(old_across, 1), **fields
        )

    def _write_pool(self, index: int, old_lines: tuple[Line, Line], fields: dict[str, Any]) -> None:
        store, pools = self._stores[index], self._operations[index].maps  # type: ignore[attr-defined]
        listed = [*map(self._listings.pool, pools, self._frames[index], old_lines, store.addresses)]
        self._write_sum(listed, old_lines[1], fields)
        self._write(codes.STORE, source=fields["target"], target=store.start, down=listed[0][2], across=listed[1][2])

    def _write_attention(self, index: int) -> None:
        store = self._stores[index]
        spare = self._space.take(store.size)
        self._write(codes.ATTEND, operation=index, target=store.start, other=spare, size=self._operations[index].places)
        self._space.give_back(spare, store.size)


#: The same object for equal lines, so that what follows from one is worked out once.
_line = lru_cache(maxsize=256)(Line)


@lru_cache(maxsize=16)
def schedule(program: Program, rows_at_once: int) -> codes.Code:
    return _Scheduler(program, rows_at_once).code()
