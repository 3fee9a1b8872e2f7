"""A tape with the same results, without work that a module does only for later passes or for training."""

from dataclasses import replace
from typing import Any

import torch

from gmdist.io.own_code.tape import Tape, View, mapped


def simplified(tape: Tape) -> Tape:
    tape = replace(tape, steps=tape.steps_behind(tape.results))
    tape = _without_running_statistics(tape)
    return _without_copies(replace(tape, steps=tape.steps_behind(tape.results)))


def _without_running_statistics(tape: Tape) -> Tape:
    """In training, batch norm updates them without using them. That matters only if a later step reads them."""
    read_later = {each.value for each in tape.results.values() if isinstance(each, View)}
    steps = []
    for step in reversed(tape.steps):
        if step.name == "native_batch_norm" and step.changed and read_later.isdisjoint(x.value for x in step.changed):
            step = replace(step, arguments=(*step.arguments[:3], None, None, *step.arguments[5:]), changed=())
        read_later.update(view.value for view in step.views)
        steps.append(step)
    return replace(tape, steps=steps[::-1])


def _without_copies(tape: Tape) -> Tape:
    """A copy stands for its source if neither changes afterwards, as with the layers of `nn.TransformerEncoder`."""
    last_written = {view.value: number for number, step in enumerate(tape.steps) for view in step.written}
    sources: dict[int, int] = {}

    def renamed(each: Any) -> Any:
        return each._replace(value=sources[each.value]) if isinstance(each, View) and each.value in sources else each

    steps = []
    for number, step in enumerate(tape.steps):
        if step.operation is torch.ops.aten.clone.default and isinstance(source := step.arguments[0], View):
            copy = step.written[0]
            is_alike = source[1:] == copy[1:] and tape.value_bytes[source.value] == tape.value_bytes[copy.value]
            if is_alike and last_written[source.value] < number == last_written[copy.value]:
                sources[copy.value] = renamed(source).value
                continue
        if any(view.value in sources for view in step.views):
            step = replace(step, arguments=mapped(renamed, step.arguments), keywords=mapped(renamed, step.keywords))
        steps.append(step)
    return replace(tape, steps=steps, results=mapped(renamed, tape.results))
