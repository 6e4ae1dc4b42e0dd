"""The matrix product that the other kernels call on blocks that are already in cache."""

from typing import Any

from llvmlite import binding
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .launch import Floats, Routine, Words
from .prefetch import Fetcher
from .simd import LANES, WORD, ZERO, at, broadcast, define, first_lanes, multiply_add, read, write

# AVX-512's registers hold 24 vectors of sums. Other CPUs have room for 6.
IS_WIDE = bool(binding.get_host_cpu_features().get("avx512f"))
WIDEST = 4 * LANES if IS_WIDE else LANES


@intrinsic(prefer_literal=True)
def _strip(typing: Any, height: Any, vectors: Any, operands: Any, first: Any, last: Any, columns: Any) -> Any:
    """Rows `first` to `last` of a strip of columns, in tiles of `height` rows by `vectors` vectors."""
    tall, wide = height.literal_value, vectors.literal_value

    def body(builder: Any, _: Any, __: Any, operands: Any, first: Any, last: Any, columns: Any) -> None:
        a, a_row, a_step, b, b_step, c, c_row, depth, adds, queue = cgutils.unpack_tuple(builder, operands)
        masks = [None] * (wide - 1) + [first_lanes(builder, builder.sub(columns, WORD((wide - 1) * LANES)))]
        sums = [[cgutils.alloca_once(builder, ZERO.type) for _ in masks] for _ in range(tall)]
        final = builder.sub(last, WORD(1))
        with cgutils.for_range_slice(builder, first, last, WORD(tall)) as (top, _):
            # A tile that overhangs repeats the last row, which costs less than another tile shape.
            rows = [builder.add(top, WORD(i)) for i in range(tall)]
            rows = [builder.select(builder.icmp_signed("<", row, final), row, final) for row in rows]
            lefts = [builder.gep(a, [builder.mul(row, a_row)]) for row in rows]
            cells = [
                (builder.gep(c, [builder.mul(row, c_row)]), WORD(j * LANES), mask, sums[i][j])
                for i, row in enumerate(rows)
                for j, mask in enumerate(masks)
            ]
            for *_, cell in cells:
                builder.store(ZERO, cell)
            fetcher = Fetcher(builder, queue)
            with cgutils.for_range(builder, depth) as loop:
                fetcher.fetch(loop.index)
                right = builder.gep(b, [builder.mul(loop.index, b_step)])
                factors = [read(builder, right, WORD(j * LANES), mask) for j, mask in enumerate(masks)]
                offset = builder.mul(loop.index, a_step)
                for left, row_sums in zip(lefts, sums, strict=True):
                    scalar = broadcast(builder, builder.load(builder.gep(left, [offset])))
                    for factor, cell in zip(factors, row_sums, strict=True):
                        builder.store(multiply_add(builder, scalar, factor, builder.load(cell)), cell)
            fetcher.advance(depth)
            with builder.if_then(builder.icmp_signed("!=", adds, WORD(0))):
                for pointer, offset, mask, cell in cells:
                    builder.store(builder.fadd(builder.load(cell), read(builder, pointer, offset, mask)), cell)
            for pointer, offset, mask, cell in cells:
                write(builder, pointer, offset, builder.load(cell), mask)

    return define(types.void, [height, vectors, operands, first, last, columns], body)


@Routine
def matmul(
    a: Floats,
    a_row: int,
    a_step: int,
    b: Floats,
    b_step: int,
    c: Floats,
    c_row: int,
    rows: int,
    columns: int,
    depth: int,
    adds: int,
    queue: Words,
) -> None:
    """c[i, j] = sum over k of a[i * a_row + k * a_step] * b[k * b_step + j], plus the old c if `adds`."""
    done = 0
    while done < columns:
        width = min(columns - done, WIDEST)
        if IS_WIDE and 4 * LANES < columns - done <= 6 * LANES:
            width = 3 * LANES  # wider strips do more work for each load, so leave no thin one at the end
        operands = (a, a_row, a_step, at(b, done), b_step, at(c, done), c_row, depth, adds, queue)
        if not IS_WIDE:
            _strip(6, 1, operands, 0, rows, width)
        elif width > 3 * LANES:
            whole = rows - rows % 6
            _strip(6, 4, operands, 0, whole, width)
            _strip(2, 4, operands, whole, rows, width)
        elif width > 2 * LANES:
            _strip(8, 3, operands, 0, rows, width)
        elif width > LANES:
            _strip(8, 2, operands, 0, rows, width)
        else:
            _strip(8, 1, operands, 0, rows, width)
        done += width
