"""The fused layer for CUDA. It makes the CPU's weights: see `cpu/generator.py`, and `cpu/products.py` for the order."""

import triton
import triton.language as tl

from gmdist.network.laws import CUT_MASS
from gmdist.sampling.backends.cpu.generator import BELOW_ONE, CUT_QUANTILE
from gmdist.sampling.backends.cpu.products import UNITS_PER_STREAM
from gmdist.sampling.backends.cuda.sums import unspecialised_kernel

_UNITS = tl.constexpr(UNITS_PER_STREAM)
_SCALE = tl.constexpr(2.0**-31 * BELOW_ONE)
_CUT_MASS = tl.constexpr(CUT_MASS)
_C0, _C1, _C2, _C3, _C4, _C5, _C6 = (tl.constexpr(float(each)) for each in CUT_QUANTILE)
_QUARTER_TURN = tl.constexpr(1.5707963267948966)


@triton.jit
def _next(a: tl.tensor, b: tl.tensor, c: tl.tensor, counter: tl.tensor):  # type: ignore[no-untyped-def]
    word = a + b + counter
    return b ^ (b >> 9), c + (c << 3), ((c << 21) | (c >> 11)) + word, counter + 1, word


@triton.jit
def _number(word: tl.tensor) -> tl.tensor:
    return word.to(tl.int32, bitcast=True).to(tl.float32)


@triton.jit
def _log_unit(word: tl.tensor, low: tl.tensor) -> tl.tensor:
    """The logarithm of a uniform on (0, 1). The hardware's is approximate, so it is kept below zero."""
    return tl.minimum(tl.log((_number(word >> 1) + low) * _SCALE), -5.9e-8)


@triton.jit
def _centred(word: tl.tensor) -> tl.tensor:
    return _number(word | 1) * _SCALE


@triton.jit
def _signed(x: tl.tensor, word: tl.tensor) -> tl.tensor:
    return tl.where((word & 1) == 1, -x, x)


@triton.jit
def _cut_normal(word: tl.tensor) -> tl.tensor:
    x = _centred(word) * _CUT_MASS
    w = -tl.log((1.0 - x) * (1.0 + x))
    return x * ((((((_C0 * w + _C1) * w + _C2) * w + _C3) * w + _C4) * w + _C5) * w + _C6)


@triton.jit
def _student(radial: tl.tensor, angular: tl.tensor, low_bits: tl.tensor, dof: tl.tensor) -> tl.tensor:
    y = _log_unit(radial, (_number(low_bits) + 0.5) / 65536.0) * (-2.0 / dof)
    expm1 = tl.where(y < 0.1, y * (1.0 + y * (0.5 + y * (1.0 / 6 + y * (1.0 / 24 + y / 120)))), tl.exp(y) - 1.0)
    return tl.sqrt(expm1 * (dof - 2.0)) * tl.sin(_centred(angular) * _QUARTER_TURN)


@triton.jit
def _pair(a: tl.tensor, b: tl.tensor, c: tl.tensor, counter: tl.tensor, dof: tl.tensor, LAW: tl.constexpr):  # type: ignore[no-untyped-def]
    a, b, c, counter, u = _next(a, b, c, counter)
    if LAW == "rademacher":
        first, second = tl.where((u >> 31) == 1, -1.0, 1.0), tl.where((u & 1) == 1, -1.0, 1.0)
    else:
        a, b, c, counter, v = _next(a, b, c, counter)
        if LAW == "uniform":
            first, second = _number(u), _number(v)
        elif LAW == "normal":
            radius, angle = tl.sqrt(-2.0 * _log_unit(u, 0.5)), _centred(v) * _QUARTER_TURN
            first, second = radius * tl.sin(angle), _signed(radius * tl.cos(angle), u)
        elif LAW == "laplace":
            first, second = _signed(_log_unit(u, 0.5), u), _signed(_log_unit(v, 0.5), v)
        elif LAW == "truncated_normal":
            first, second = _cut_normal(u), _cut_normal(v)
        else:
            tl.static_assert(LAW == "student_t", "this law has no draw in Triton")
            a, b, c, counter, w = _next(a, b, c, counter)
            first = _student(v, w, u >> 16, dof)
            a, b, c, counter, v = _next(a, b, c, counter)
            a, b, c, counter, w = _next(a, b, c, counter)
            second = _student(v, w, u & 0xFFFF, dof)
    return a, b, c, counter, first, second


@unspecialised_kernel
def layer_kernel(
    h: tl.tensor,
    peaks: tl.tensor | None,
    out: tl.tensor,
    key0: tl.int64,
    key1: tl.int64,
    first_network: tl.int64,
    first_unit: tl.int64,
    tile: tl.int64,
    stream: tl.int64,
    scale: tl.float64,
    dof: tl.float32,
    fan_in: tl.int32,
    width: tl.int32,
    inputs: tl.int32,
    networks: tl.int32,
    rows_at_once: tl.int32,
    add: tl.int32,
    LAW: tl.constexpr,
    NETWORKS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """A thread follows one network's stream through one group of units.

    Sums have the type of `h`. If it was divided by each network's `peaks`, they are multiplied back.
    """
    groups = tl.cdiv(width, _UNITS)
    group = tl.program_id(0) % groups
    network = tl.program_id(0) // groups * NETWORKS + tl.arange(0, NETWORKS)
    which = tl.program_id(1) * INPUTS + tl.arange(0, INPUTS)
    mask = (which < inputs)[:, None] & (network < networks)[None, :]
    offsets, stride = which[:, None] * networks + network[None, :], inputs.to(tl.int64) * networks
    factor, dof = tl.full([NETWORKS], scale, tl.float64), tl.full([], dof, tl.float32)
    if peaks is not None:
        factor *= tl.load(peaks + network, network < networks, 0.0)
    zero = tl.zeros([NETWORKS], tl.uint32)
    a, b, c, counter = tl.philox(
        key0.to(tl.uint64) | (key1.to(tl.uint64) << 32),
        (first_network.to(tl.int64) + network).to(tl.uint32),
        zero + (first_unit // _UNITS + group).to(tl.uint32),
        zero + tile.to(tl.uint32),
        zero + stream.to(tl.uint32),
    )
    for top in range(0, fan_in, rows_at_once):
        for unit in range(group * _UNITS, tl.minimum((group + 1) * _UNITS, width), 2):
            even = tl.zeros([INPUTS, NETWORKS], h.dtype.element_ty)
            odd = tl.zeros([INPUTS, NETWORKS], h.dtype.element_ty)
            for row in range(top, tl.minimum(top + rows_at_once, fan_in)):
                a, b, c, counter, first, second = _pair(a, b, c, counter, dof, LAW)
                value = tl.load(h + row * stride + offsets, mask, 0.0)
                even += first[None, :] * value
                odd += second[None, :] * value
            at, has_odd = out + unit * stride + offsets, mask & (tl.zeros_like(offsets) + unit + 1 < width)
            even_z, odd_z = even * factor[None, :], odd * factor[None, :]
            if add + top > 0:
                even_z += tl.load(at, mask, 0.0)
                odd_z += tl.load(at + stride, has_odd, 0.0)
            tl.store(at, even_z, mask)
            tl.store(at + stride, odd_z, has_odd)
