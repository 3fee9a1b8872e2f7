"""A tile on a card, as Dask holds it. Dask cannot send a CUDA tensor, and takes any tensor for 80 bytes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gmdist.inference.tile_algebra import to_device, to_host


class CardTile:
    """It travels as a NumPy array, and returns to a card when a step needs it. So any process can hold one."""

    def __init__(self, values: torch.Tensor | np.ndarray, device: str) -> None:
        self._values, self._device = values, device

    def tensor(self) -> torch.Tensor:
        if isinstance(self._values, np.ndarray):
            self._values = to_device(self._values, self._device)
        return self._values

    def __reduce__(self) -> tuple[Any, ...]:
        return CardTile, (to_host(self._values), self._device)

    def __sizeof__(self) -> int:
        return self._values.nbytes

    @property
    def __cuda_array_interface__(self) -> Any:
        """By this, dask-cuda counts the tile against the card's memory, and not the host's."""
        return self._values.__cuda_array_interface__  # type: ignore[union-attr]


def with_card_tiles(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a step that takes and returns tensors."""
    result = function(*(each.tensor() if isinstance(each, CardTile) else each for each in arguments))
    return CardTile(result, str(result.device)) if isinstance(result, torch.Tensor) else result
