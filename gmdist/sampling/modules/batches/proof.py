"""Whether one run of the user's code stands for all of them.

It does if its only chance is torch's global generator, and no random value reaches Python: every run then makes
the same calls. The watcher checks what goes through torch, and `outside.py` the rest. Last, the tape is tried against a
plain run.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gmdist.io.own_code.global_generators import key_generators, places_of_other_generators
from gmdist.io.own_code.tape import NotReplayable, Tape, View, agree
from gmdist.io.own_code.watch import Watcher
from gmdist.sampling.modules.batches.outside import PYTHONS_GENERATOR, Outside
from gmdist.sampling.modules.batches.replay import literal_results
from gmdist.sampling.modules.batches.schedule import is_worth_replaying
from gmdist.sampling.modules.batches.simplify import simplified

Work = Callable[[], Mapping[str, Tensor]]
#: A fused kernel rounds otherwise than the steps that stand for it, and depth amplifies that.
_ROUNDING = 1e-2


def proven_tape(work: Work, *roots: object) -> Tape:
    """`work` must have run once before, so that imports and caches are done. Raises NotReplayable.

    `roots` are the user's objects that it calls. The caller must have borrowed the global generators.
    """
    first = _watched(work, 1)
    if not is_worth_replaying(simplified(first.tape), first.tape):  # before the other runs, which would then be costly
        raise NotReplayable("its time goes into arithmetic, which batches would not shorten")
    outside = Outside(*roots)
    key_generators([2], "cpu")
    with outside.listening():
        plain = work()
    end, before = torch.get_rng_state(), outside.state()
    second = _watched(work, 3)
    # Dask's threads draw from Python's generator too, so a move counts only against code that can name it.
    if first.moves_pythons_generator and second.moves_pythons_generator and outside.names_pythons_generator():
        raise NotReplayable(PYTHONS_GENERATOR)
    after = outside.state()
    for name in before | after:
        if before.get(name) != after.get(name):
            raise NotReplayable(f"it changes state that outlives the call ({name})")
    if first.changed_outside & second.changed_outside:
        raise NotReplayable("it changes a tensor that outlives the call")
    if not first.tape.same_as(second.tape):
        raise NotReplayable("two runs of it made different calls")
    if not any(isinstance(each, View) for each in first.tape.results.values()):
        raise NotReplayable("nothing random reaches its output")
    key_generators([2], "cpu")
    replayed = literal_results(first.tape)
    ends_alike = torch.equal(torch.get_rng_state(), end)
    if not (ends_alike and all(agree(plain[name], replayed[name], _ROUNDING) for name in plain)):
        raise NotReplayable("a replay of its operations gave other values than it does")
    return first.tape


class _Watched(NamedTuple):
    tape: Tape
    changed_outside: set[StorageWeakRef]
    moves_pythons_generator: bool


def _watched(work: Work, key: int) -> _Watched:
    key_generators([key], "cpu")
    watcher, before = Watcher(), places_of_other_generators()
    tape = watcher.tape_of(work)
    after = places_of_other_generators()
    if after[1] != before[1]:
        raise NotReplayable("it draws from NumPy's generator")
    return _Watched(tape, watcher.changed_outside, after[0] != before[0])
