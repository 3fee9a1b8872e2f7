"""Inputs with the program that compares them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from gmdist.runtime.progress import Advance, no_progress
from gmdist.runtime.threads import default_threads
from gmdist.theory.kernels.layered.blocks import Blocks
from gmdist.theory.kernels.layered.one_norm import fill_by_angle
from gmdist.theory.kernels.layered.program import Program
from gmdist.theory.kernels.layered.rules import Request, write_program


@dataclass(frozen=True, eq=False)
class LayeredPoints:
    """The `Points` of any network. They hold only the inputs, and each tile finds again what it needs of them."""

    request: Request
    dtype: str
    x: np.ndarray

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice) -> "LayeredPoints":
        return replace(self, x=self.x[rows])

    @property
    def program(self) -> Program:
        return write_program(self.request)

    def _blocks(self, kinds: int, device: str, threads: int, advance: Advance) -> Blocks:
        return Blocks(self.program, kinds, np.dtype(self.dtype), device, threads, advance)

    def diagonals(self, device: str, threads: int, advance: Advance = no_progress) -> np.ndarray:
        """Over (output, kind, input)."""
        return self._blocks(self.request.kinds, device, threads, advance).diagonal(self.x)

    @cached_property
    def variances(self) -> np.ndarray:
        return self.diagonals("cpu", default_threads())[-1]

    @property
    def variance(self) -> np.ndarray:
        return self.variances[-1]

    def fill(self, out: Any, columns: "LayeredPoints | None", device: str, threads: int, advance: Advance) -> None:
        """`out` is over (output, kind, row, column), and may lack the first of the kinds."""
        others = None if columns is None else columns.x
        if device == "cpu" and fill_by_angle(out, self.program, self.x, others, threads, advance):
            return
        for down, across, values in self._blocks(out.shape[1], device, threads, advance).between(self.x, others):
            if isinstance(out, np.ndarray) and isinstance(values, torch.Tensor):
                values = values.cpu().numpy()
            out[:, :, down, across] = values
            if columns is None and down != across:
                out[:, :, across, down] = values.mT

    def _last_kinds(self, kinds: int, columns: "LayeredPoints | None", device: str, threads: int) -> Any:
        shape = 1, kinds, len(self), len(self if columns is None else columns)
        out = np.empty(shape) if device == "cpu" else torch.empty(shape, dtype=torch.float64, device=device)
        self.fill(out, columns, device, threads, no_progress)
        return out[0]

    def tiles(self, columns: "LayeredPoints | None", device: str = "cpu", threads: int = 1) -> Any:
        return self._last_kinds(self.request.kinds, columns, device, threads)

    def tile(self, columns: "LayeredPoints | None", device: str = "cpu", threads: int = 1) -> Any:
        return self._last_kinds(1, columns, device, threads)[0]
