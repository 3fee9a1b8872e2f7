"""A Numba value that holds one number for each of 16 networks, in SIMD registers.

Numba's own vectoriser keeps a generator's state in memory; this type keeps it in registers.
LLVM maps it to whatever vector width the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), LANES))


def _spread(context: Any, builder: Any, value: Any, source: Any, lanes: Lanes) -> Any:
    if isinstance(source, Lanes):
        return value
    empty = ir.Constant(context.get_value_type(lanes), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, source, lanes.dtype), ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))


def _define(operation: Callable[..., Any], on_integers: str | None, on_floats: str | None) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        lanes = left if isinstance(left, Lanes) else right

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a, b = (_spread(context, builder, *pair, lanes) for pair in zip(args, signature.args, strict=True))
            if isinstance(lanes.dtype, types.Float):
                return getattr(builder, str(on_floats))(a, b, flags=["contract"])
            return getattr(builder, str(on_integers))(a, b)

        return lanes(left, right), generate

    @overload(operation, strict=False)
    def _(left: Any, right: Any) -> Any:
        if isinstance(left, Lanes) or isinstance(right, Lanes):
            return lambda left, right: apply(left, right)
        return None


_define(operator.add, "add", "fadd")
_define(operator.sub, "sub", "fsub")
_define(operator.mul, "mul", "fmul")
_define(operator.truediv, None, "fdiv")
_define(operator.xor, "xor", None)
_define(operator.and_, "and_", None)
_define(operator.or_, "or_", None)
_define(operator.lshift, "shl", None)
_define(operator.rshift, "lshr", None)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    vector = context.get_value_type(Lanes(signature.args[0].dtype))
    return builder.bitcast(builder.gep(array.data, [args[1]]), vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """The lanes that start at a flat offset of a contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4)

    return Lanes(array.dtype)(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, signature, args), align=4)

    return types.none(array, types.intp, Lanes(array.dtype)), generate


@intrinsic
def full(_: Any, value: Any, dtype: Any) -> Any:
    lanes = Lanes(dtype.dtype)
    return lanes(value, dtype), lambda context, builder, _, args: _spread(context, builder, args[0], value, lanes)


@intrinsic
def convert(_: Any, value: Any, dtype: Any) -> Any:
    """The same numbers in another type. Integer lanes become floats as if they were signed."""
    source, target = value.dtype, dtype.dtype
    if isinstance(source, types.Float):
        instruction = "fpext" if target.bitwidth > source.bitwidth else "fptrunc"
    elif isinstance(target, types.Float):
        instruction = "sitofp"
    else:
        instruction = "zext" if target.bitwidth > source.bitwidth else "trunc"

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(args[0], context.get_value_type(signature.return_type))

    return Lanes(target)(value, dtype), generate


@intrinsic
def view(_: Any, value: Any, dtype: Any) -> Any:
    """The same bits in another type."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return Lanes(dtype.dtype)(value, dtype), generate


def _llvm_function(name: str) -> Any:
    @intrinsic
    def apply(_: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            element = f"{'f' if isinstance(value.dtype, types.Float) else 'i'}{value.dtype.bitwidth}"
            kind = ir.FunctionType(args[0].type, [args[0].type])
            return builder.call(
                cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}{element}"), args
            )

        return value(value), generate

    return apply


sqrt, absolute, count_bits = map(_llvm_function, ("sqrt", "fabs", "ctpop"))


@intrinsic
def less(_: Any, left: Any, right: Any) -> Any:
    """1.0 where left < right, and 0.0 elsewhere."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.uitofp(builder.fcmp_ordered("<", *args), args[0].type)

    return left(left, left), generate


@intrinsic
def minimum(_: Any, left: Any, right: Any) -> Any:
    """NaN where `left` is."""
    return left(left, left), lambda context, builder, _, args: builder.select(
        builder.fcmp_ordered(">", *args), args[1], args[0]
    )
