"""The float32 matrix product of the CPU kernels.

The right operand is first copied into panels of `TILE_COLUMNS` columns. Each tile of the output is
then accumulated in registers from `TILE_ROWS` rows of the left operand and one panel.
"""

from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numba.types import Array, Integer, Number
from numpy import ndarray

from rllib_graphmarl.kernels.simd import Intrinsic, Values, emit_broadcast, emit_multiply_add
from rllib_graphmarl.kernels.vector_cpu import (
    INDEX,
    LANES,
    VECTOR,
    allocate_array,
    broadcast,
    compile_subroutine,
    emit_address,
    emit_load,
    emit_minimum,
    emit_select_less,
    emit_store,
    load,
    load_column,
    store,
)

TILE_ROWS, TILE_COLUMNS = 6, 2 * LANES
"""12 vectors per tile: enough to saturate a core, and few enough to fit in its registers."""
L2_FLOATS = 32_768
"""The number of panel elements that are assumed to stay in the L2 cache."""
BLOCK_ROWS = 16 * TILE_ROWS
"""The number of rows that the kernels keep in the cache between two products."""


@compile_subroutine
def allocate_block(num_rows: int, width: int) -> ndarray:
    """Return a matrix with an odd number of cache lines per row, so a column uses all sets."""
    return allocate_array((num_rows, (-(-width // 16) | 1) * 16))[:, :width]


@compile_subroutine
def fill_zeros(matrix: ndarray) -> None:
    for row in range(len(matrix)):
        for i in range(0, matrix.shape[1], LANES):
            store(matrix, (row, i), broadcast(0))


@compile_subroutine
def pack_panels(matrix: ndarray) -> ndarray:
    """Split `matrix` into panels."""
    depth, num_columns = matrix.shape
    panels = allocate_array((-(-num_columns // TILE_COLUMNS), depth, TILE_COLUMNS))
    for panel in range(len(panels)):
        column = panel * TILE_COLUMNS
        for row in range(depth):
            store(panels, (panel, row, 0), load(matrix, (row, column)))
            store(panels, (panel, row, LANES), load(matrix, (row, column + LANES)))
    return panels


@compile_subroutine
def pack_transpose(matrix: ndarray) -> ndarray:
    """Split `matrix.T` into panels."""
    num_columns, depth = matrix.shape
    panels = allocate_array((-(-num_columns // TILE_COLUMNS), depth, TILE_COLUMNS))
    for column in range(0, num_columns, LANES):
        for row in range(depth):
            index = column // TILE_COLUMNS, row, column % TILE_COLUMNS
            store(panels, index, load_column(matrix, column, row))
    return panels


@intrinsic
def _multiply_tile(
    _: object,
    a: Array,
    panels: Array,
    addend: Array,
    out: Array,
    minimum: Number,
    row: Integer,
    panel: Integer,
) -> Intrinsic:
    """Compute the tile of `multiply_panels` that starts at `row` and belongs to `panel`."""

    def emit_code(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        a, panels, addend, out = (
            context.make_array(sig.args[i])(context, builder, args[i]) for i in range(4)
        )
        minimum, first_row, panel = emit_broadcast(builder, args[4], LANES), args[5], args[6]
        num_rows, depth = cgutils.unpack_tuple(builder, a.shape)
        column = builder.mul(panel, INDEX(TILE_COLUMNS))
        num_columns = builder.sub(builder.extract_value(out.shape, 1), column)
        # Rows past the end repeat the last row, and store the same values again.
        last_row = builder.sub(num_rows, INDEX(1))
        rows = [
            emit_minimum(builder, builder.add(first_row, INDEX(i)), last_row)
            for i in range(TILE_ROWS)
        ]
        is_matrix = builder.icmp_signed(">", builder.extract_value(addend.shape, 0), INDEX(1))

        def locate(array: object, row: Value, offset: int) -> Value:
            start = builder.add(column, INDEX(offset))
            return builder.gep(emit_address(builder, array, row), [start])

        def emit_tile(counts: dict[int, Value | None]) -> None:
            """Emit a tile of one vector per item of `counts`: its offset and number of lanes."""
            cells = [(row, offset) for row in rows for offset in counts]
            totals = {cell: cgutils.alloca_once_value(builder, VECTOR(None)) for cell in cells}
            start = emit_address(builder, panels, panel)
            with cgutils.for_range(builder, depth) as loop:
                pointer = builder.gep(start, [builder.mul(loop.index, INDEX(TILE_COLUMNS))])
                b = {i: emit_load(builder, builder.gep(pointer, [INDEX(i)])) for i in counts}
                for (row, offset), total in totals.items():
                    factor = builder.load(emit_address(builder, a, row, loop.index))
                    update = emit_multiply_add(builder, builder.load(total), factor, b[offset])
                    builder.store(update, total)
            results = []
            for (row, offset), total in totals.items():
                pointer = locate(addend, builder.select(is_matrix, row, INDEX(0)), offset)
                x = builder.fadd(builder.load(total), emit_load(builder, pointer, counts[offset]))
                results.append(emit_select_less(builder, x, minimum, minimum, x))
            for (row, offset), x in zip(cells, results, strict=True):
                emit_store(builder, locate(out, row, offset), x, counts[offset])

        def has_columns(count: int) -> Value:
            return builder.icmp_signed(">=", num_columns, INDEX(count))

        with builder.if_else(has_columns(LANES + 1)) as (wide, narrow):
            with wide:
                emit_tile({0: None, LANES: builder.sub(num_columns, INDEX(LANES))})
            with narrow:
                emit_tile({0: num_columns})

    return types.void(a, panels, addend, out, types.float32, types.intp, types.intp), emit_code


@compile_subroutine
def multiply_panels(
    a: ndarray, panels: ndarray, addend: ndarray, out: ndarray, minimum: float
) -> None:
    """`out[:] = maximum(a @ panels + addend, minimum)`

    `addend` may be `out`, or a single row. `a` may have any strides.
    """
    group_size = max(1, L2_FLOATS // (a.shape[1] * TILE_COLUMNS))
    for first_panel in range(0, len(panels), group_size):
        for row in range(0, len(a), TILE_ROWS):
            for panel in range(first_panel, min(first_panel + group_size, len(panels))):
                _multiply_tile(a, panels, addend, out, minimum, row, panel)
