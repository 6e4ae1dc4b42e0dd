"""The matrix product that the other kernels call on blocks of their scratch memory."""

from typing import Any, NamedTuple

from .jit import Count, Floats, Routine, Words
from .prefetch import Fetcher
from .scalars import Variable, choose, least, loop, parts, repeating, when
from .target import current
from .vectors import LINE, Pointer, bfloat_pairs, dot_pairs, first_lanes, only, splat, where


class Product(NamedTuple):
    """c[i, j] = sum over k of a[i * a_row + k * a_step] * b[k * b_step + j], plus the old c if `adds`.

    The rows of b and c are read and written in whole vectors. In bf16, each element of a and b is a pair along k.
    """

    a: Floats
    a_row: Count
    a_step: Count
    b: Floats
    b_step: Count
    c: Floats
    c_row: Count
    rows: Count
    columns: Count
    depth: Count
    adds: Count
    queue: Words
    upcoming: Floats  # memory that the next product needs, to prefetch beside the queue
    upcoming_lines: Count = 0


def tile_heights() -> dict[int, int]:
    """For each width in vectors, the rows of sums that the registers hold."""
    return {4: 6, 3: 8, 2: 8, 1: 8} if current().registers == 32 else {2: 6, 1: 8}


def _strip(
    p: Product, fetcher: Fetcher, steps: Variable, first: Any, last: Any, height: int, width: int, bf16: bool
) -> None:
    lanes = current().lanes
    # The next tile's rows of a: they follow these, or they lie beside them if a is transposed.
    ahead = choose(p.a_step == 1, height * p.a_row, LINE // 4 + height)
    ahead_step = choose(p.a_step == 1, least(height + 2, LINE // 4), p.a_step)
    for top in loop(first, last, height):
        # A tile that overhangs repeats the last row, which costs less than another tile shape.
        rows = [least(top + i, last - 1) for i in range(height)]
        lefts, outs = [p.a + row * p.a_row for row in rows], [p.c + row * p.c_row for row in rows]
        sums = [[Variable(splat(0)) for _ in range(width)] for _ in rows]
        for k in loop(p.depth):
            fetcher.fetch()
            if width > 1:  # a thin tile has no load to spare
                (lefts[0] + ahead).prefetch(k * ahead_step)
                p.upcoming.prefetch(least(steps.get() + k, p.upcoming_lines) * (LINE // 4))
            factors = [(p.b + k * p.b_step).load(j * lanes) for j in range(width)]
            for left, row_sums in zip(lefts, sums, strict=True):
                scalar = left[k * p.a_step]
                for factor, total in zip(factors, row_sums, strict=True):
                    total.set(dot_pairs(scalar, factor, total.get()) if bf16 else total.get() + scalar * factor)
        steps.add(p.depth)
        cells = [(out, j * lanes, total) for out, own in zip(outs, sums, strict=True) for j, total in enumerate(own)]
        with when(p.adds != 0):
            for out, offset, total in cells:
                total.add(out.load(offset))
        for out, offset, total in cells:
            out.store(offset, total.get())


@Routine
def matmul(product: Product, *, bf16: bool) -> None:
    lanes, heights = current().lanes, tile_heights()
    widest, vectors = max(heights), parts(product.columns, lanes)
    done, steps, fetcher = Variable(0), Variable(0), Fetcher(product.queue)
    with repeating(lambda: done.get() < vectors):
        left = vectors - done.get()
        chosen = least(left, widest)
        if widest == 4:  # wider strips do more work for each load, so leave no thin one at the end
            chosen = choose((left == 5) | (left == 6) | (left == 9), 3, chosen)
        strip = product._replace(b=product.b + done.get() * lanes, c=product.c + done.get() * lanes)
        for width, height in heights.items():
            with when(chosen == width):
                if width < 3:
                    _strip(strip, fetcher, steps, 0, product.rows, height, width, bf16)
                else:
                    rest = product.rows % height
                    whole = product.rows - choose(rest > 4, 0, rest)
                    _strip(strip, fetcher, steps, 0, whole, height, width, bf16)
                    _strip(strip, fetcher, steps, whole, product.rows, 2, width, bf16)
        done.add(chosen)
    fetcher.close()


def pair_rows(source: Pointer, pitch: Any, rows: Any, columns: Any, target: Pointer, target_pitch: Any) -> None:
    """Round a matrix to bf16, with each two rows interleaved into one. It may be done in place."""
    for pair in loop(parts(rows, 2)):
        upper, has_lower = source + 2 * pair * pitch, 2 * pair + 1 < rows
        lower = upper + choose(has_lower, pitch, 0)
        for column in loop(0, columns, current().lanes):
            pairs = bfloat_pairs(upper.load(column), where(has_lower, lower.load(column), 0), interleaved=True)
            target.store(pair * target_pitch + column, pairs)


def pair_columns(source: Pointer, pitch: Any, rows: Any, columns: Any, target: Pointer, target_pitch: Any) -> None:
    """Round a matrix to bf16, so that each two columns are one. It may be done in place."""
    lanes = current().lanes
    for row in loop(rows):
        for pair in loop(0, parts(columns, 2), lanes):
            first, second = (
                only(first_lanes(columns - column), source.load(row * pitch + column))
                for column in (2 * pair, 2 * pair + lanes)
            )
            target.store(row * target_pitch + pair, bfloat_pairs(first, second, interleaved=False))
