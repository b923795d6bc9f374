"""A Numba type for one SIMD register of `LANES` float32 values.

Vectors support `+`, `-`, `*` and `/`, with scalars too. Loops written with them need no remainder
loop and no aliasing checks, so they compile and run faster than auto-vectorized ones. Each
access compares its index with the array's width. Asserting that arrays have equal widths lets the
compiler share one comparison among them.

Numba's disk cache notices changes only in a kernel's own file. After editing a function that
kernels in other files call, delete `__pycache__`.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import binding, ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.types import Array, BaseTuple, Integer, Type

from rllib_graphmarl.kernels.jit import compile_kernel
from rllib_graphmarl.kernels.simd import FASTMATH, INT32, Intrinsic, Values, emit_broadcast

LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
FLOAT, INDEX = ir.FloatType(), ir.IntType(64)
VECTOR = ir.VectorType(FLOAT, LANES)
CACHE_LINE_BYTES = 64
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
compile_vector_kernel = compile_kernel(**_OPTIONS, nogil=True)
compile_subroutine = compile_kernel(**_OPTIONS, no_cpython_wrapper=True)
"""For a function that only kernels call, which then compiles faster. Python cannot call it."""


class Vector(Type):
    def __init__(self) -> None:
        super().__init__("Vector")


vector = Vector()
register_model(Vector)(partial(models.PrimitiveModel, be_type=VECTOR))


def _call_llvm(builder: IRBuilder, name: str, result: ir.Type, *args: Value, **flags: Any) -> Value:
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, args, **flags)


def _emit_mask(builder: IRBuilder, count: Value) -> Value:
    lanes = ir.VectorType(INT32, LANES)(list(range(LANES)))
    return builder.icmp_signed(
        "<", lanes, emit_broadcast(builder, builder.trunc(count, INT32), LANES)
    )


def emit_minimum(builder: IRBuilder, a: Value, b: Value) -> Value:
    """Return the smaller of two integers."""
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def emit_address(builder: IRBuilder, array: Any, *indices: Value) -> Value:
    """Return a pointer to `array[indices]`, without wraparound or bounds checks."""
    pointer = builder.bitcast(array.data, cgutils.voidptr_t)
    for index, stride in zip(indices, cgutils.unpack_tuple(builder, array.strides), strict=False):
        pointer = builder.gep(pointer, [builder.mul(index, stride)])
    return builder.bitcast(pointer, FLOAT.as_pointer())


def emit_load(builder: IRBuilder, pointer: Value, count: Value | None = None) -> Value:
    """Load the first `count` lanes, or all. The others are 0."""
    pointer = builder.bitcast(pointer, VECTOR.as_pointer())
    if count is None:
        return builder.load(pointer, align=4)
    result = cgutils.alloca_once(builder, VECTOR)
    with builder.if_else(builder.icmp_signed(">=", count, INDEX(LANES)), True) as (full, masked):
        with full:
            builder.store(emit_load(builder, pointer), result)
        with masked:
            args = pointer, INT32(4), _emit_mask(builder, count), VECTOR(None)
            builder.store(_call_llvm(builder, f"masked.load.v{LANES}f32.p0", VECTOR, *args), result)
    return builder.load(result)


def emit_store(builder: IRBuilder, pointer: Value, x: Value, count: Value | None = None) -> None:
    """Store the first `count` lanes of `x`, or all."""
    pointer = builder.bitcast(pointer, VECTOR.as_pointer())
    if count is None:
        builder.store(x, pointer, align=4)
        return
    with builder.if_else(builder.icmp_signed(">=", count, INDEX(LANES)), True) as (full, masked):
        with full:
            emit_store(builder, pointer, x)
        with masked:
            args = x, pointer, INT32(4), _emit_mask(builder, count)
            _call_llvm(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), *args)


def _get_vector_address(
    context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
) -> tuple[Value, Value]:
    """Return the address of `args[0][args[1]]`, and the number of elements left in its row."""
    if signature.args[0].dtype != types.float32:
        raise TypeError(f"Expected an array of float32, not of {signature.args[0].dtype}.")
    array = context.make_array(signature.args[0])(context, builder, args[0])
    *indices, column = cgutils.unpack_tuple(builder, args[1])
    num_columns = builder.extract_value(array.shape, len(indices))
    pointer = builder.gep(emit_address(builder, array, *indices), [column])
    return pointer, builder.sub(num_columns, column)


@intrinsic
def allocate_array(_: object, shape: BaseTuple) -> Intrinsic:
    """`np.empty(shape, np.float32)`, aligned to cache lines."""
    result = Array(types.float32, len(shape), "C")

    def emit_code(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        sizes, strides = cgutils.unpack_tuple(builder, args[0]), [INDEX(4)]
        for size in reversed(sizes):
            strides.insert(0, builder.mul(strides[0], size))
        meminfo = context.nrt.meminfo_alloc_aligned(builder, strides[0], CACHE_LINE_BYTES)
        data = builder.bitcast(context.nrt.meminfo_data(builder, meminfo), FLOAT.as_pointer())
        array = context.make_array(result)(context, builder)
        return context.populate_array(
            array, data=data, shape=sizes, strides=strides[1:], itemsize=4, meminfo=meminfo
        )._getvalue()

    return result(types.UniTuple(types.intp, len(shape))), emit_code


@intrinsic
def view_matrix(_: object, address: Integer, num_rows: Integer, width: Integer) -> Intrinsic:
    """Return the contiguous float32 matrix at `address`, which the caller must keep alive."""
    # With the type of any slice, a function that takes both compiles only once.
    result = Array(types.float32, 2, "A")

    def emit_code(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        data = builder.inttoptr(args[0], FLOAT.as_pointer())
        strides = [builder.mul(args[2], INDEX(4)), INDEX(4)]
        array = context.make_array(result)(context, builder)
        return context.populate_array(
            array, data=data, shape=list(args[1:]), strides=strides, itemsize=4, meminfo=None
        )._getvalue()

    return result(types.intp, types.intp, types.intp), emit_code


@intrinsic
def load(_: object, array: Array, index: BaseTuple) -> Intrinsic:
    """Load a vector from `index` along the contiguous last axis. Lanes past its end are 0."""

    def emit_code(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return emit_load(builder, *_get_vector_address(context, builder, sig, args))

    return vector(array, types.UniTuple(types.intp, array.ndim)), emit_code


@intrinsic
def store(_: object, array: Array, index: BaseTuple, x: Vector) -> Intrinsic:
    """Store `x` at `index` along the contiguous last axis, except for lanes past its end."""

    def emit_code(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        pointer, count = _get_vector_address(context, builder, sig, args)
        emit_store(builder, pointer, args[2], count)

    return types.void(array, types.UniTuple(types.intp, array.ndim), vector), emit_code


@intrinsic
def accumulate(_: object, array: Array, index: BaseTuple, x: Vector) -> Intrinsic:
    """`store(array, index, load(array, index) + x)`"""

    def emit_code(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        pointer, count = _get_vector_address(context, builder, sig, args)
        total = builder.fadd(emit_load(builder, pointer, count), args[2], flags=["contract"])
        emit_store(builder, pointer, total, count)

    return types.void(array, types.UniTuple(types.intp, array.ndim), vector), emit_code


@intrinsic
def load_column(_: object, matrix: Array, row: Integer, column: Integer) -> Intrinsic:
    """Load `matrix[row : row + LANES, column]`. Lanes past the end repeat the last row."""

    def emit_code(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        array, result = context.make_array(matrix)(context, builder, args[0]), VECTOR(None)
        last_row = builder.sub(builder.extract_value(array.shape, 0), INDEX(1))
        for lane in range(LANES):
            index = emit_minimum(builder, builder.add(args[1], INDEX(lane)), last_row)
            element = builder.load(emit_address(builder, array, index, args[2]))
            result = builder.insert_element(result, element, INT32(lane))
        return result

    return vector(matrix, types.intp, types.intp), emit_code


@intrinsic
def sum_lanes(_: object, x: Vector) -> Intrinsic:
    def emit_code(_: BaseContext, builder: IRBuilder, __: Signature, args: Values) -> Value:
        name = f"vector.reduce.fadd.v{LANES}f32"
        return _call_llvm(builder, name, FLOAT, FLOAT(0), args[0], fastmath=FASTMATH)

    return types.float32(vector), emit_code


@intrinsic
def keep_lanes(_: object, x: Vector, count: Integer) -> Intrinsic:
    """Set all lanes but the first `count` to 0."""

    def emit_code(_: BaseContext, builder: IRBuilder, __: Signature, args: Values) -> Value:
        return builder.select(_emit_mask(builder, args[1]), args[0], VECTOR(None))

    return vector(vector, types.intp), emit_code


def _lower_elementwise(emit: Callable[..., Value]) -> Callable[..., Value]:
    """Return the lowering that calls `emit(builder, *vectors)`, with scalars broadcast."""

    def emit_code(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        vectors = [
            x
            if type_ == vector
            else emit_broadcast(builder, context.cast(builder, x, type_, types.float32), LANES)
            for x, type_ in zip(args, sig.args, strict=True)
        ]
        return emit(builder, *vectors)

    return emit_code


def emit_select_less(builder: IRBuilder, a: Value, b: Value, x: Value, y: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", a, b), x, y)


@intrinsic
def select_less(_: object, a: Type, b: Type, x: Type, y: Type) -> Intrinsic:
    """`x if a < b else y` in each lane."""
    return vector(a, b, x, y), _lower_elementwise(emit_select_less)


@intrinsic
def clip(_: object, x: Vector, low: Type, high: Type) -> Intrinsic:
    """Limit `x` to `[low, high]`. NaN stays NaN."""

    def emit(builder: IRBuilder, x: Value, low: Value, high: Value) -> Value:
        x = emit_select_less(builder, x, low, low, x)
        return emit_select_less(builder, high, x, high, x)

    return vector(x, low, high), _lower_elementwise(emit)


@intrinsic
def broadcast(_: object, scalar: types.Number) -> Intrinsic:
    return vector(scalar), _lower_elementwise(lambda _, x: x)


def _define_operator(function: Callable[..., Any], instruction: Callable[..., Value]) -> None:
    type_callable(function)(lambda _: lambda a, b: vector if vector in (a, b) else None)
    emit_code = _lower_elementwise(partial(instruction, flags=["contract"]))
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operands)(emit_code)


_define_operator(operator.add, IRBuilder.fadd)
_define_operator(operator.iadd, IRBuilder.fadd)
_define_operator(operator.sub, IRBuilder.fsub)
_define_operator(operator.mul, IRBuilder.fmul)
_define_operator(operator.truediv, IRBuilder.fdiv)


@compile_subroutine
def compute_tanh(x: Any) -> Any:
    """A rational minimax approximation on `[-9, 9]`. The absolute error is below 4e-7."""
    x = clip(x, -9, 9)
    s = x * x
    p = 1 + s * (0.13383974 + s * (0.003498988 + s * (2.066113e-5 + s * 1.3419635e-8)))
    q = 1 + s * (0.46717295 + s * (0.025890175 + s * (3.291025e-4 + s * 7.804653e-7)))
    return x * p / q
