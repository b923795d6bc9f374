"""SIMD intrinsics for Numba, which compiles short loops of constant length to scalar code.

They take contiguous arrays and flat offsets into them. Each `size` is a compile-time constant.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numba.types import Array, Integer, Literal, Number

FASTMATH = ("reassoc", "contract", "nsz")
INT32 = ir.IntType(32)
type Values = Sequence[Value]
type Intrinsic = tuple[Signature, Callable[..., Value | None]]


def _get_pointer(
    context: BaseContext, builder: IRBuilder, type_: Array, array: Value, start: Value, size: int
) -> Value:
    data = context.make_array(type_)(context, builder, array).data
    vector = ir.VectorType(context.get_value_type(type_.dtype), size)
    return builder.bitcast(builder.gep(data, [start]), vector.as_pointer())


def emit_broadcast(builder: IRBuilder, scalar: Value, size: int) -> Value:
    vector = builder.insert_element(ir.VectorType(scalar.type, size)(None), scalar, INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, size)(None))


def emit_multiply_add(builder: IRBuilder, total: Value, factor: Value, x: Value) -> Value:
    scaled = builder.fmul(x, emit_broadcast(builder, factor, x.type.count), flags=FASTMATH)
    return builder.fadd(total, scaled, flags=FASTMATH)


@intrinsic(prefer_literal=True)
def compute_dot(
    _: object, a: Array, a_start: Integer, b: Array, b_start: Integer, size: Literal
) -> Intrinsic:
    """`a[a_start : a_start + size] @ b[b_start : b_start + size]`"""

    def emit_code(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        zero, length = context.get_constant(a.dtype, 0), size.literal_value
        if not length:
            return zero
        x = builder.load(_get_pointer(context, builder, a, args[0], args[1], length), align=4)
        y = builder.load(_get_pointer(context, builder, b, args[2], args[3], length), align=4)
        reduce_add = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(zero.type, [zero.type, x.type]),
            f"llvm.vector.reduce.fadd.v{length}f{a.dtype.bitwidth}",
        )
        products = builder.fmul(x, y, flags=FASTMATH)
        return builder.call(reduce_add, [zero, products], fastmath=FASTMATH)

    return a.dtype(a, types.intp, b, types.intp, size), emit_code


@intrinsic(prefer_literal=True)
def add_scaled(
    _: object, out: Array, start: Integer, factor: Number, b: Array, b_start: Integer, size: Literal
) -> Intrinsic:
    """`out[start : start + size] += factor * b[b_start : b_start + size]`"""

    def emit_code(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> None:
        if length := size.literal_value:
            target = _get_pointer(context, builder, out, args[0], args[1], length)
            x = builder.load(_get_pointer(context, builder, b, args[3], args[4], length), align=4)
            total = emit_multiply_add(builder, builder.load(target, align=4), args[2], x)
            builder.store(total, target, align=4)

    return types.void(out, types.intp, out.dtype, b, types.intp, size), emit_code
