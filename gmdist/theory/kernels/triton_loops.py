"""`cpu_loops` for CUDA. Each loop is one launch, which reads and writes a tile once. Tensors are contiguous."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gmdist.runtime.devices import launching_triton
from gmdist.theory.kernels.cpu_loops import REMAINDER_POLYNOMIAL, SAME

#: Of the patch that one program takes.
ROWS, COLUMNS = 16, 64
#: The points whose coefficients one program makes.
POINTS = 16
_NEARLY_ONE = tl.constexpr(1 - SAME)
_POLYNOMIAL_TERMS = tl.constexpr(len(REMAINDER_POLYNOMIAL))


@triton.jit
def _patch(rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's rows and columns, held inside the tile, and which of its entries are its to store."""
    across = tl.cdiv(columns, COLUMNS)
    i = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    j = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    return tl.minimum(i, rows - 1), tl.minimum(j, columns - 1), (i < rows) & (j < columns)


@triton.jit
def _mixed(c: tl.tensor, shares: tl.tensor, others: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    c = c * tl.load(shares) * tl.load(others) + tl.load(shares + rows) * tl.load(others + columns)
    nearly_one = tl.full([1, 1], _NEARLY_ONE, tl.float64)  # a bare number would be compared in float32
    return tl.where(c > nearly_one, 1.0, tl.where(c < -nearly_one, -1.0, c))


@triton.jit(do_not_specialize=["rows", "columns"])
def mix_kernel(
    before: tl.tensor,
    c: tl.tensor,
    shares: tl.tensor,
    others: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i, j, inside = _patch(rows, columns, ROWS, COLUMNS)
    values = tl.load(before + i * columns + j, inside, 0.0)
    tl.store(c + i * columns + j, _mixed(values, shares + i, others + j, rows, columns), inside)


@triton.jit(do_not_specialize=["maps", "rows", "columns"])
def arc_cosine_kernel(
    c: tl.tensor,
    shares: tl.tensor,
    others: tl.tensor,
    numbers: tl.tensor,
    maps: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`numbers` holds `opposite`, `kink` and the polynomial, since a float argument would be rounded to float32."""
    i, j, inside = _patch(rows, columns, ROWS, COLUMNS)
    shares, others = shares + i, others + j
    values = _mixed(tl.load(c + i * columns + j, inside, 0.0), shares, others, rows, columns)
    for _ in range(1, maps):
        u, remainder = 1 - tl.abs(values), tl.zeros_like(values)
        for k in tl.static_range(_POLYNOMIAL_TERMS):
            remainder = remainder * (2 * u - 1) + tl.load(numbers + 1 + _POLYNOMIAL_TERMS - k)
        values = tl.where(values > 0, values, -tl.load(numbers) * values)
        values += tl.load(numbers + 1) * u * tl.sqrt(u) * remainder
        shares, others = shares + 2 * rows, others + 2 * columns
        values = _mixed(values, shares, others, rows, columns)
    tl.store(c + i * columns + j, values, inside)


@triton.jit(do_not_specialize=["terms", "rows", "columns"])
def series_kernel(
    c: tl.tensor,
    own: tl.tensor,
    others: tl.tensor,
    terms: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i, j, inside = _patch(rows, columns, ROWS, COLUMNS)
    values = tl.load(c + i * columns + j, inside, 0.0)
    total = tl.zeros_like(values)
    for step in range(terms):
        k = (terms - 1 - step).to(tl.int64)
        total = total * values + tl.load(own + k * rows + i) * tl.load(others + k * columns + j)
    tl.store(c + i * columns + j, total, inside)


@triton.jit(do_not_specialize=["terms", "points"])
def coefficients_kernel(
    out: tl.tensor,
    spline: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    row_length: tl.tensor,
    terms: tl.tensor,
    points: tl.tensor,
    BASIS: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    """A program makes the even terms of some points, or the odd ones, and then what they leave out."""
    point, parity = (tl.program_id(0) * POINTS + tl.arange(0, POINTS)).to(tl.int64), tl.program_id(1)
    basis = tl.minimum(point, points - 1)[:, None] * BASIS + tl.arange(0, BASIS)[None, :]
    spline, weight = spline + tl.load(rows + basis) * row_length, tl.load(weights + basis)
    left, stride = tl.sum(tl.load(spline + parity) * weight, 1), points.to(tl.int64)
    for k in range(parity, terms, 2):
        value = tl.sum(tl.load(spline + 2 + k) * weight, 1)
        left -= value * value
        tl.store(out + stride * k + point, value, point < points)
    tl.store(out + stride * (terms + parity) + point, tl.sqrt(tl.maximum(left, 0.0)), point < points)


def _launch(kernel: Any, c: Tensor, *arguments: Any) -> None:
    rows, columns = c.shape
    with launching_triton(c.device):
        kernel[(triton.cdiv(rows, ROWS) * triton.cdiv(columns, COLUMNS),)](*arguments, rows, columns, ROWS, COLUMNS)


def mix_rows(before: Tensor, c: Tensor, shares: Tensor, others: Tensor) -> None:
    _launch(mix_kernel, c, before.contiguous(), c, shares, others)


def arc_cosine_layers(c: Tensor, shares: Tensor, others: Tensor, opposite: float, kink: float) -> None:
    """`cpu_loops.power_layers`, for a function that is linear on each side of zero."""
    numbers = torch.tensor([opposite, kink, *REMAINDER_POLYNOMIAL], dtype=torch.float64, device=c.device)
    _launch(arc_cosine_kernel, c, c, shares, others, numbers, len(shares))


def coefficients(spline: Tensor, rows: Tensor, weights: Tensor, terms: int) -> Tensor:
    """`HermiteTable.coefficients`, from its spline and a `spline_basis`."""
    (points, basis), out = rows.shape, spline.new_empty(terms + 2, len(rows))
    launch: Any = coefficients_kernel[triton.cdiv(points, POINTS), 2]
    with launching_triton(out.device):
        launch(out, spline, rows, weights, spline.shape[1], terms, points, basis, POINTS)
    return out


def mehler_series(c: Tensor, own: Tensor, others: Tensor) -> None:
    _launch(series_kernel, c, c, own, others, len(own))
