"""Where a block's random tensors lie."""

import torch
from torch import Tensor

from gmdist.io.own_code.tape import Tape, View, fills


class Values:
    """The random tensors of a block, each with the modules on a first axis.

    A value that is viewed in several ways lies as it did in the watched module, one module after another. Any other
    stays as its operation left it, which spares a copy.
    """

    def __init__(self, tape: Tape, count: int, viewed_once: set[int], device: str) -> None:
        self.count, self._bytes, self._viewed_once, self._device = count, tape.value_bytes, viewed_once, device
        self._held: dict[int, Tensor] = {}

    def read(self, view: View) -> Tensor:
        held = self._held[view.value]
        if view.value in self._viewed_once:
            return held
        held = held if held.dtype == view.dtype else held.view(view.dtype)
        strides = self._elements(view), *view.strides
        return held.as_strided((self.count, *view.shape), strides, held.storage_offset() + view.offset)

    def make_room(self, view: View) -> Tensor:
        shape = (self.count, *view.shape) if view.value in self._viewed_once else (self.count * self._elements(view),)
        self._held[view.value] = torch.empty(shape, dtype=view.dtype, device=self._device)
        return self.read(view)

    def keep(self, view: View, tensor: Tensor, inputs: list[Tensor]) -> None:
        """`tensor` is copied unless it is memory of its own, laid out as is needed."""
        shape = self.count, *view.shape
        if tensor.shape != shape:
            raise RuntimeError(f"a batched step gave shape {tuple(tensor.shape)}, not {shape}")
        address = tensor.untyped_storage().data_ptr()
        fits = tensor.dtype == view.dtype and fills(shape, tensor.stride(), tensor.numel())
        fits = fits and all(each.untyped_storage().data_ptr() != address for each in inputs)
        if fits and view.value in self._viewed_once:
            self._held[view.value] = tensor
        elif fits and self._lies_as_watched(view, tensor):
            self._held[view.value] = tensor.as_strided((tensor.numel(),), (1,))
        else:
            self.make_room(view).copy_(tensor)

    def keep_draws(self, view: View, draws: Tensor, is_new: bool) -> None:
        draws = draws.to(self._device)
        if is_new and fills(view.shape, view.strides, self._elements(view)):  # then in the order of its memory
            self.keep(view, draws.as_strided((self.count, *view.shape), (draws.shape[1], *view.strides)), [])
        else:
            (self.make_room if is_new else self.read)(view).copy_(draws.view(self.count, *view.shape))

    def free(self, values: list[int]) -> None:
        for value in values:
            del self._held[value]

    def _elements(self, view: View) -> int:
        return self._bytes[view.value] // view.dtype.itemsize

    def _lies_as_watched(self, view: View, tensor: Tensor) -> bool:
        wanted = zip(tensor.shape, tensor.stride(), (self._elements(view), *view.strides), strict=True)
        is_whole = tensor.numel() == self.count * self._elements(view)
        return is_whole and all(size == 1 or found == stride for size, found, stride in wanted)
