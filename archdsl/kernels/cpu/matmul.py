"""The matrix product that the other kernels call on blocks of their scratch memory."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .formulas import Evaluation, Form
from .jit import Count, Floats, Routine, Words
from .prefetch import Fetcher
from .scalars import Condition, Variable, choose, least, loop, parts, repeating, when
from .target import current
from .vectors import LINE, Pointer, bfloat_pairs, dot_pairs, first_lanes, last_vector, only, splat, where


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


class _Tile(NamedTuple):
    top: Any
    last: Any  # the rows from here on overhang
    column: Any
    sums: list[list[Variable]]


def _strip(
    p: Product,
    column: Any,
    fetcher: Fetcher,
    steps: Variable,
    first: Any,
    last: Any,
    height: int,
    width: int,
    bf16: bool,
    finish: Callable[[_Tile], None] | None,
) -> None:
    p, lanes = p._replace(b=p.b + column, c=p.c + column), current().lanes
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
                with when(k < p.upcoming_lines - steps.get()):
                    p.upcoming.prefetch((steps.get() + k) * (LINE // 4))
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
        if finish:
            finish(_Tile(top, last, column, sums))
        else:
            for out, offset, total in cells:
                out.store(offset, total.get())


def _multiply(product: Product, bf16: bool, finish: Callable[[_Tile], None] | None = None) -> None:
    lanes, heights = current().lanes, tile_heights()
    widest, vectors = max(heights), parts(product.columns, lanes)
    done, steps, fetcher = Variable(0), Variable(0), Fetcher(product.queue)
    with repeating(lambda: done.get() < vectors):
        left = vectors - done.get()
        chosen = least(left, widest)
        if widest == 4:  # wider strips do more work for each load, so leave no thin one at the end
            chosen = choose((left == 5) | (left == 6) | (left == 9), 3, chosen)
        strip = partial(_strip, product, done.get() * lanes, fetcher, steps, bf16=bf16, finish=finish)
        for width, height in heights.items():
            with when(chosen == width):
                if width < 3:
                    strip(0, product.rows, height, width)
                else:
                    rest = product.rows % height
                    whole = product.rows - choose(rest > 4, 0, rest)
                    strip(0, whole, height, width)
                    strip(whole, product.rows, 2, width)
        done.add(chosen)
    fetcher.close()


@Routine
def matmul(product: Product, *, bf16: bool) -> None:
    _multiply(product, bf16)


def can_finish(form: Form) -> bool:
    return not form.by_image and all(kind == "store" for kind, _, _ in form.ends)


@Routine
def finishing_matmul(
    product: Product, parameters: Words, first_row: Count, first_channel: Count, *, bf16: bool, form: Form
) -> None:
    """The results go to a sink's formula, and not to c."""
    formula, lanes = Evaluation(form, parameters, 0), current().lanes

    def finish(tile: _Tile) -> None:
        def column(j: int, mask: Condition | None) -> None:
            with formula.column(first_channel + tile.column + j * lanes, mask) as evaluate:
                for i, sums in enumerate(tile.sums):
                    # No row twice: the formula may overwrite what it reads.
                    with when(tile.top + i < tile.last):
                        evaluate(first_row + tile.top + i, sums[j].get())

        whole = len(tile.sums[0]) - 1
        for j in range(whole):
            column(j, None)
        last_vector(product.columns - tile.column - whole * lanes, partial(column, whole))

    _multiply(product, bf16, finish)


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
