"""What a user's module is called with: one batch, a tuple of positional arguments, or a dict of keywords."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gmdist.errors import GmdistError


@dataclass(frozen=True, eq=False)
class ModuleInputs:
    positional: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (*self.positional, *self.keywords.values()) if isinstance(each, Tensor)]

    @property
    def rows(self) -> int:
        """The size of the batch, which the first array has."""
        return len(next(each for each in self.tensors if each.ndim))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "ModuleInputs":
        def one(value: Any) -> Any:
            return function(value) if isinstance(value, Tensor) else value

        return ModuleInputs(tuple(map(one, self.positional)), {name: one(each) for name, each in self.keywords.items()})

    def summary(self) -> str | dict[str, str]:
        """Enough for a store to notice other inputs."""
        if len(self.positional) == 1:
            return _summary(self.positional[0])
        return {str(name): _summary(each) for name, each in (*enumerate(self.positional), *self.keywords.items())}


def _summary(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return f"shape {tuple(value.shape)}, {hashlib.sha256(value.double().cpu().numpy().tobytes()).hexdigest()[:16]}"


def as_module_inputs(inputs: Any) -> ModuleInputs:
    if isinstance(inputs, Mapping):
        found = ModuleInputs((), {name: _argument(f"inputs.{name}", each) for name, each in inputs.items()})
    elif isinstance(inputs, tuple) and not _is_only_numbers(inputs):
        found = ModuleInputs(tuple(_argument(f"inputs[{i}]", each) for i, each in enumerate(inputs)), {})
    else:
        found = ModuleInputs((_tensor("inputs", inputs),), {})
    # Only the first must be finite: a mask may hold −inf.
    batch = next((each for each in found.tensors if each.ndim), None)
    if batch is None or not batch.numel() or not batch.isfinite().all():
        shape = "none" if batch is None else f"shape {tuple(batch.shape)}"
        raise GmdistError(f"inputs: must be finite numbers whose first axis is the batch; got {shape}")
    return found


def _is_only_numbers(value: Any) -> bool:
    """Nested tuples of bare numbers hold no array, so they are one."""
    return all(map(_is_only_numbers, value)) if isinstance(value, tuple) else isinstance(value, int | float)


def _argument(field: str, value: Any) -> Any:
    """Flags, numbers and text are passed as they are."""
    return value if value is None or isinstance(value, int | float | str) else _tensor(field, value)


def _tensor(field: str, value: Any) -> Tensor:
    try:
        return value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        raise GmdistError(f"{field}: must be an array of numbers whose first axis is the batch") from None
