"""A vector of 16 floats as a Numba type, which LLVM maps to the CPU's own registers.

LLVM's automatic vectoriser can't keep a tile of sums in registers, nor mask the end of a short row.
A *window* is a tuple of vectors, one for each position of a small square. Elementwise functions take either.
"""

import operator
from collections.abc import Callable
from math import inf, isqrt
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .launch import inlined

LANES = 16
WORD, INT, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
VECTOR = ir.VectorType(FLOAT, LANES)
MASK = ir.VectorType(ir.IntType(1), LANES)
ZERO = ir.Constant(VECTOR, None)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


Vector = VectorType()


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, VECTOR)


# Building blocks, on LLVM's values.


def _llvm(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments, **options)


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, LANES), order))


def broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return _shuffle(builder, builder.insert_element(empty, scalar, INT(0)), empty, [0] * LANES)


def first_lanes(builder: Any, count: Any) -> Any:
    lanes = ir.Constant(ir.VectorType(INT, LANES), list(range(LANES)))
    count = _llvm(builder, "smin.i64", WORD, count, WORD(LANES))
    return builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, INT)))


def read(builder: Any, pointer: Any, offset: Any, mask: Any = None) -> Any:
    address = builder.bitcast(builder.gep(pointer, [offset]), VECTOR.as_pointer())
    if mask is None:
        return builder.load(address, align=4)
    return _llvm(builder, "masked.load.v16f32.p0", VECTOR, address, INT(4), mask, ZERO)


def write(builder: Any, pointer: Any, offset: Any, value: Any, mask: Any = None) -> None:
    address = builder.bitcast(builder.gep(pointer, [offset]), VECTOR.as_pointer())
    if mask is None:
        builder.store(value, address, align=4)
    else:
        _llvm(builder, "masked.store.v16f32.p0", ir.VoidType(), value, address, INT(4), mask)


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _llvm(builder, "fmuladd.v16f32", VECTOR, a, b, c)


def define(result: Any, kinds: list[Any], body: Callable[..., Any]) -> Any:
    """What an intrinsic's typing function returns. `body` takes the builder and the arguments."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = body(builder, *values)
        return cgutils.pack_array(builder, value) if isinstance(value, list) else value

    return result(*(types.int64 if type(kind) is types.Integer else kind for kind in kinds)), generate


@inlined
def in_whole_vectors(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


# Pointers.


@intrinsic
def at(typing: Any, pointer: Any, offset: Any) -> Any:
    return define(pointer, [pointer, offset], lambda builder, pointer, offset: builder.gep(pointer, [offset]))


@intrinsic
def given(typing: Any, pointer: Any) -> Any:
    """Whether a pointer is a tensor's, and not None's."""
    return define(types.boolean, [pointer], cgutils.is_not_null)


@intrinsic
def floats_at(typing: Any, address: Any) -> Any:
    return define(types.CPointer(types.float32), [address], lambda b, address: b.inttoptr(address, FLOAT.as_pointer()))


@intrinsic
def words_at(typing: Any, pointer: Any) -> Any:
    return define(types.CPointer(types.int64), [pointer], lambda b, pointer: b.bitcast(pointer, WORD.as_pointer()))


@intrinsic
def address_of(typing: Any, pointer: Any) -> Any:
    return define(types.int64, [pointer], lambda builder, pointer: builder.ptrtoint(pointer, WORD))


def prefetch_address(builder: Any, address: Any) -> None:
    reading, second_level, data = INT(0), INT(2), INT(1)
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    _llvm(builder, "prefetch.p0", ir.VoidType(), pointer, reading, second_level, data)


@intrinsic
def prefetch(typing: Any, pointer: Any, offset: Any) -> Any:
    return define(types.void, [pointer, offset], lambda b, p, i: prefetch_address(b, b.ptrtoint(b.gep(p, [i]), WORD)))


# Memory. Only the first `count` lanes are touched, and the others read as zero.


@intrinsic
def load(typing: Any, pointer: Any, offset: Any, count: Any) -> Any:
    return define(Vector, [pointer, offset, count], lambda b, p, offset, n: read(b, p, offset, first_lanes(b, n)))


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, count: Any, value: Any) -> Any:
    kinds = [pointer, offset, count, value]
    return define(types.void, kinds, lambda b, p, offset, n, value: write(b, p, offset, value, first_lanes(b, n)))


@intrinsic
def accumulate(typing: Any, pointer: Any, offset: Any, count: Any, value: Any) -> Any:
    def body(builder: Any, pointer: Any, offset: Any, count: Any, value: Any) -> None:
        mask = first_lanes(builder, count)
        write(builder, pointer, offset, builder.fadd(read(builder, pointer, offset, mask), value), mask)

    return define(types.void, [pointer, offset, count, value], body)


_SMALL, _WHOLE = ir.VectorType(ir.IntType(8), LANES), ir.VectorType(INT, LANES)


@intrinsic
def load_bytes(typing: Any, pointer: Any, offset: Any) -> Any:
    """16 bytes, as numbers."""

    def body(builder: Any, pointer: Any, offset: Any) -> Any:
        small = builder.load(builder.bitcast(builder.gep(pointer, [offset]), _SMALL.as_pointer()), align=1)
        return builder.sitofp(builder.zext(small, _WHOLE), VECTOR)

    return define(Vector, [pointer, offset], body)


@intrinsic
def store_bytes(typing: Any, pointer: Any, offset: Any, value: Any) -> Any:
    def body(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
        small = builder.trunc(builder.fptosi(value, _WHOLE), _SMALL)
        builder.store(small, builder.bitcast(builder.gep(pointer, [offset]), _SMALL.as_pointer()), align=1)

    return define(types.void, [pointer, offset, value], body)


def _grid(builder: Any, side: int, place: Any, count: Any) -> list[tuple[Any, Any]]:
    """The offset and mask of each position of a window.

    `place` is the corner's offset, the row and column steps, and the ranges of rows and of columns that exist.
    """
    corner, row_step, column_step, top, bottom, left, right = cgutils.unpack_tuple(builder, place)
    lanes = first_lanes(builder, count)

    def masks(low: Any, high: Any) -> list[Any]:
        inside = (
            builder.and_(builder.icmp_signed("<=", low, WORD(i)), builder.icmp_signed("<", WORD(i), high))
            for i in range(side)
        )
        return [builder.select(flag, lanes, ir.Constant(MASK, None)) for flag in inside]

    rows, columns = masks(top, bottom), masks(left, right)
    starts = [builder.add(corner, builder.mul(row_step, WORD(i))) for i in range(side)]
    return [
        (builder.add(start, builder.mul(column_step, WORD(j))), builder.and_(row, column))
        for start, row in zip(starts, rows, strict=True)
        for j, column in enumerate(columns)
    ]


_PLACE = types.UniTuple(types.int64, 7)


@intrinsic(prefer_literal=True)
def load_window(typing: Any, side: Any, pointer: Any, place: Any, count: Any) -> Any:
    def body(builder: Any, _: Any, pointer: Any, place: Any, count: Any) -> Any:
        return [
            read(builder, pointer, offset, mask) for offset, mask in _grid(builder, side.literal_value, place, count)
        ]

    return define(types.UniTuple(Vector, side.literal_value**2), [side, pointer, _PLACE, count], body)


@intrinsic
def store_window(typing: Any, pointer: Any, place: Any, count: Any, window: Any) -> Any:
    def body(builder: Any, pointer: Any, place: Any, count: Any, values: Any) -> None:
        grid = _grid(builder, isqrt(len(window)), place, count)
        for (offset, mask), value in zip(grid, cgutils.unpack_tuple(builder, values), strict=True):
            write(builder, pointer, offset, value, mask)

    return define(types.void, [pointer, _PLACE, count, window], body)


@intrinsic
def transpose(
    typing: Any, source: Any, source_step: Any, rows: Any, columns: Any, target: Any, target_step: Any
) -> Any:
    """Write a block of at most 16 x 16 floats, transposed, as 16 whole vectors."""

    def body(builder: Any, source: Any, step: Any, rows: Any, columns: Any, target: Any, target_step: Any) -> None:
        lanes, nothing = first_lanes(builder, columns), ir.Constant(MASK, None)
        masks = [builder.select(builder.icmp_signed("<", WORD(i), rows), lanes, nothing) for i in range(LANES)]
        block = [read(builder, source, builder.mul(step, WORD(i)), mask) for i, mask in enumerate(masks)]
        half = LANES // 2
        orders = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
        for _ in range(4):  # interleaving the two halves four times transposes 16 rows
            block = [_shuffle(builder, block[i], block[i + half], order) for i in range(half) for order in orders]
        for i, value in enumerate(block):
            write(builder, target, builder.mul(target_step, WORD(i)), value)

    return define(types.void, [source, source_step, rows, columns, target, target_step], body)


# Arithmetic.


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    return define(Vector, [types.float32], broadcast)


@intrinsic
def floor_of(typing: Any, relu: Any) -> Any:
    """The floor with which `at_least` is a ReLU, or else changes nothing."""

    def body(builder: Any, relu: Any) -> Any:
        return builder.select(builder.icmp_signed("!=", relu, WORD(0)), ZERO, broadcast(builder, FLOAT(-inf)))

    return define(Vector, [relu], body)


@intrinsic
def total(typing: Any, value: Any) -> Any:
    def body(builder: Any, value: Any) -> Any:
        return _llvm(builder, "vector.reduce.fadd.v16f32", FLOAT, FLOAT(0), value, fastmath=("reassoc",))

    return define(types.float32, [value], body)


def _elementwise(operation: Callable[..., Any], *kinds: Any) -> Any:
    """`operation` on vectors, or on each position of windows, where a lone vector serves every position."""
    window = next((kind for kind in kinds if kind != Vector), None)

    def body(builder: Any, *values: Any) -> Any:
        if window is None:
            return operation(builder, *values)
        lists = ([v] * len(window) if v.type == VECTOR else cgutils.unpack_tuple(builder, v) for v in values)
        return [operation(builder, *each) for each in zip(*lists, strict=True)]

    return define(window or Vector, list(kinds), body)


@intrinsic
def plus(typing: Any, a: Any, b: Any) -> Any:
    return _elementwise(lambda builder, a, b: builder.fadd(a, b), a, b)


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""
    return _elementwise(multiply_add, a, b, c)


@intrinsic
def at_least(typing: Any, value: Any, floor: Any) -> Any:
    """The larger of the two. A NaN in `value` stays, so that a diverged run is seen to be."""
    return _elementwise(lambda b, value, floor: b.select(b.fcmp_ordered(">", floor, value), floor, value), value, floor)


@intrinsic
def where_above(typing: Any, value: Any, floor: Any, yes: Any, no: Any) -> Any:
    """`yes` where `value` is above `floor` or either is NaN, else `no`."""
    return _elementwise(lambda b, v, f, yes, no: b.select(b.fcmp_unordered(">", v, f), yes, no), value, floor, yes, no)


@intrinsic
def where_equal(typing: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    return _elementwise(
        lambda builder, a, b, yes, no: builder.select(builder.fcmp_ordered("==", a, b), yes, no), a, b, yes, no
    )


def _register_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda context: lambda a, b: Vector if a == b == Vector else None)
    lower_builtin(function, Vector, Vector)(lambda context, builder, _, values: getattr(builder, instruction)(*values))


for _function, _instruction in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")):
    _register_operator(_function, _instruction)
