"""The order in which a tape's steps are replayed, how many modules go at once, and whether that pays."""

import math
from collections import defaultdict

from gmdist.io.own_code.tape import Step, Tape, View

_MOST_MODULES = 512
#: A block's mean step writes about this much: enough to outweigh the call, and little enough to stay in cache.
_STEP_BYTES = 2**19
#: All that a block holds at once, unless one module takes more.
_BLOCK_BYTES = 2**25
#: Rough times on one core, fixed so that every machine chooses alike. A replay saves these: each of Python's
#: calls to torch, and each number that torch draws.
_CALL_SECONDS, _DRAW_SECONDS = 5e-6, 2.5e-9
#: It adds these: each step of a block, and each byte that it writes where torch would use a fused kernel or no copy.
_STEP_SECONDS, _BYTE_SECONDS = 20e-6, 0.2e-9


def just_in_time(tape: Tape) -> list[Step]:
    """The steps that matter, with each weight drawn when it is first needed. So only one layer's are held."""
    steps = tape.steps_behind(tape.results)
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    waits_for: list[list[int]] = []
    for number, step in enumerate(steps):
        earlier = {writer[view.value] for view in step.views if view.value in writer}
        for view in step.written:
            earlier.update(readers.pop(view.value, ()))
            writer[view.value] = number
        for view in step.views:
            readers[view.value].append(number)
        waits_for.append(sorted(earlier))
    # Depth first, into the latest step first: a layer's input is then ready before its weights are drawn.
    pending = sorted({writer[each.value] for each in tape.results.values() if isinstance(each, View)}, reverse=True)
    done: dict[int, Step] = {}
    while pending:
        if waiting := [each for each in waits_for[pending[-1]] if each not in done]:
            pending.extend(waiting)
        else:
            number = pending.pop()
            done[number] = steps[number]
    return list(done.values())


def freed_after(steps: list[Step], tape: Tape) -> list[list[int]]:
    """For each step, the values that nothing later needs."""
    last = {view.value: number for number, step in enumerate(steps) for view in (*step.views, *step.written)}
    kept = {each.value for each in tape.results.values() if isinstance(each, View)}
    freed: list[list[int]] = [[] for _ in steps]
    for value in last.keys() - kept:
        freed[last[value]].append(value)
    return freed


def peak_bytes(steps: list[Step], tape: Tape) -> int:
    """Of one module."""
    held: set[int] = set()
    now = peak = 0
    for step, freed in zip(steps, freed_after(steps, tape), strict=True):
        new = {view.value for view in step.written} - held
        held |= new
        now += sum(tape.value_bytes[each] for each in new)
        peak = max(peak, now)
        now -= sum(tape.value_bytes[each] for each in freed)
    return peak


def block_size(steps: list[Step], tape: Tape) -> int:
    """A power of two. Torch's rounding depends on it, so it follows from the tape alone."""
    written = sum(map(_bytes_written, steps))
    by_cache, by_memory = _STEP_BYTES * len(steps) // max(written, 1), _BLOCK_BYTES // max(peak_bytes(steps, tape), 1)
    most = min(_MOST_MODULES, by_cache, by_memory)
    return 1 << max(most.bit_length() - 1, 0)


def is_worth_replaying(tape: Tape, as_watched: Tape) -> bool:
    steps = just_in_time(tape)
    drawn = sum(math.prod(step.written[0].shape) for step in as_watched.steps if step.stream is not None)
    written = sum(_bytes_written(step) for step in steps if step.stream is None)
    added = _STEP_SECONDS * len(steps) / block_size(steps, tape) + _BYTE_SECONDS * written
    return _CALL_SECONDS * tape.calls + _DRAW_SECONDS * drawn > added


def _bytes_written(step: Step) -> int:
    return sum(math.prod(view.shape) * view.dtype.itemsize for view in step.written)
