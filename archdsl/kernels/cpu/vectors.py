"""Vectors of floats, and the memory that they come from, inside a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import ir

from .scalars import INT32, WORD, Condition, Int, Value, Variable, either, intrinsic, least, loop, when, word, writing
from .target import current

FLOAT, BYTE, INT16 = ir.FloatType(), ir.IntType(8), ir.IntType(16)
LINE = 64  # bytes in a line of the cache
_ELEMENTS = {
    torch.float32: (FLOAT, "f32"),
    torch.float64: (ir.DoubleType(), "f64"),
    torch.bfloat16: (INT16, "i16"),
    torch.uint8: (BYTE, "i8"),
    torch.int64: (WORD, "i64"),
}


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


def _of(element: Any, times: int = 1) -> Any:
    return ir.VectorType(element, times * current().lanes)


def _filled(element: Any, number: float) -> Any:
    return ir.Constant(_of(element), [number] * current().lanes)


def _shuffle(first: Any, second: Any, order: Sequence[int]) -> Any:
    return writing.builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(order)), list(order)))


def broadcast(scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    return _shuffle(writing.builder.insert_element(empty, scalar, INT32(0)), empty, [0] * lanes)


def _operands(*values: Any) -> list[Any]:
    element = next((value.value.type.element for value in values if isinstance(value, Value)), FLOAT)
    return [value.value if isinstance(value, Value) else _filled(element, float(value)) for value in values]


def _arithmetic(instruction: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def apply(self: Any, other: Any) -> "Vector":
        operands = _operands(other, self) if swapped else _operands(self, other)
        # `contract` lets LLVM fuse a product into a sum, and nothing else: NaN and infinity keep their meaning.
        return Vector(getattr(writing.builder, instruction)(*operands, flags=("contract",)))

    return apply


def _comparison(sign: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: Condition(writing.builder.fcmp_ordered(sign, *_operands(self, other)))


class Vector(Value):
    __add__ = __radd__ = _arithmetic("fadd")
    __mul__ = __rmul__ = _arithmetic("fmul")
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv"), _arithmetic("fdiv", swapped=True)
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__ = _comparison("==")

    def __neg__(self) -> "Vector":
        return Vector(writing.builder.fneg(self.value))

    def __abs__(self) -> "Vector":
        return self._call("fabs")

    def _call(self, name: str) -> "Vector":
        return Vector(intrinsic(f"{name}.v{current().lanes}f32", self.value.type, self.value))

    def sqrt(self) -> "Vector":
        return self._call("sqrt")

    def rounded(self) -> "Vector":
        return self._call("roundeven")

    def is_nan(self) -> Condition:
        return Condition(writing.builder.fcmp_unordered("uno", self.value, self.value))

    def wide(self) -> "Vector":
        """In float64."""
        return Vector(writing.builder.fpext(self.value, _of(ir.DoubleType())))

    def narrow(self) -> "Vector":
        return Vector(writing.builder.fptrunc(self.value, _of(FLOAT)))

    def _across_lanes(self, join: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        lanes, result, distance = current().lanes, self, 1
        while distance < lanes:
            result = join(result, Vector(_shuffle(result.value, result.value, [i ^ distance for i in range(lanes)])))
            distance *= 2
        return result

    def total(self) -> "Vector":
        """The sum of the lanes, in every lane."""
        return self._across_lanes(lambda a, b: a + b)

    def largest(self) -> "Vector":
        return self._across_lanes(at_least)


def splat(number: Any) -> Vector:
    """A Python number or a kernel's integer, in every lane."""
    if isinstance(number, Int):
        return Vector(broadcast(writing.builder.sitofp(number.value, FLOAT), current().lanes))
    return Vector(_filled(FLOAT, float(number)))


def from_bits(bits: Any) -> Vector:
    return Vector(broadcast(writing.builder.bitcast(writing.builder.trunc(bits, INT32), FLOAT), current().lanes))


def where(condition: Condition, yes: Any, no: Any) -> Vector:
    return Vector(writing.builder.select(condition.value, *_operands(yes, no)))


def at_least(x: Vector, floor: Any) -> Vector:
    """A NaN in `x` stays, so that a diverged run is seen to be."""
    return where(x < floor, floor, x)


def at_most(x: Vector, ceiling: Any) -> Vector:
    return where(x > ceiling, ceiling, x)


def power_of_two(exponent: Vector) -> Vector:
    """For whole exponents from -126 to 127."""
    # Adding 2^23 leaves the biased exponent in the lowest bits.
    bits = writing.builder.bitcast((exponent + (2**23 + 127)).value, _of(INT32))
    return Vector(writing.builder.bitcast(writing.builder.shl(bits, _filled(INT32, 23)), _of(FLOAT)))


def exponent_of(x: Vector) -> Vector:
    """floor(log2(x)), for a positive normal number."""
    bits = writing.builder.lshr(writing.builder.bitcast(x.value, _of(INT32)), _filled(INT32, 23))
    return Vector(writing.builder.sitofp(bits, _of(FLOAT))) - 127


def first_lanes(count: Any) -> Condition:
    lanes = current().lanes
    limit = broadcast(writing.builder.trunc(word(least(count, lanes)), INT32), lanes)
    return Condition(writing.builder.icmp_signed("<", ir.Constant(_of(INT32), list(range(lanes))), limit))


def only(mask: Condition | None, x: Vector, otherwise: float = 0.0) -> Vector:
    return x if mask is None else where(mask, x, otherwise)


def each_vector(count: Any, body: Callable[[Int, Condition | None], None]) -> None:
    """Run `body(offset, mask)` over `count` floats. Where masks are dear, only the tail has one."""
    lanes = current().lanes
    if current().cheap_masks:
        for offset in loop(0, count, lanes):
            body(offset, first_lanes(count - offset))
        return
    whole = count - count % lanes
    for offset in loop(0, whole, lanes):
        body(offset, None)
    with when(whole < count):
        body(whole, first_lanes(count - whole))


def last_vector(count: Any, body: Callable[[Condition | None], None]) -> None:
    """Run `body(mask)` for a vector that holds `count` floats, or is full."""
    if current().cheap_masks:
        body(first_lanes(count))
        return
    with either(count >= current().lanes) as (full, part):
        with full:
            body(None)
        with part:
            body(first_lanes(count))


def sum_over(count: Any, term: Callable[[Int], Vector]) -> Vector:
    """The sum of `term(offset)` over `count` floats of scratch memory, in every lane."""
    total = Variable(splat(0))
    each_vector(count, lambda offset, mask: total.add(only(mask, term(offset))))
    return total.get().total()


def transposed(rows: list[Vector]) -> list[Vector]:
    lanes, block = current().lanes, [row.value for row in rows]
    half = lanes // 2
    orders = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):  # interleaving the two halves this often transposes them
        block = [_shuffle(block[i], block[i + half], order) for i in range(half) for order in orders]
    return list(map(Vector, block))


def _to_bfloat(x: Vector) -> Any:
    builder = writing.builder
    if current().bf16_dot:
        return builder.bitcast(intrinsic("x86.avx512bf16.cvtneps2bf16.512", _of(_Bfloat()), x.value), _of(INT16))
    bits, sixteen = builder.bitcast(x.value, _of(INT32)), _filled(INT32, 16)
    to_even = builder.add(builder.and_(builder.lshr(bits, sixteen), _filled(INT32, 1)), _filled(INT32, 0x7FFF))
    rounded = builder.select(x.is_nan().value, _filled(INT32, 0x7FC00000), builder.add(bits, to_even))
    return builder.trunc(builder.lshr(rounded, sixteen), _of(INT16))


def bfloat_pairs(first: Vector, second: Vector, interleaved: bool) -> Vector:
    """Two vectors rounded to bf16, in the space of one: lane beside lane, or the second after the first."""
    lanes = current().lanes
    both = intrinsic("x86.avx512bf16.cvtne2ps2bf16.512", _of(_Bfloat(), 2), second.value, first.value)
    both = writing.builder.bitcast(both, _of(INT16, 2))
    if interleaved:
        both = _shuffle(both, both, [i // 2 + i % 2 * lanes for i in range(2 * lanes)])
    return Vector(writing.builder.bitcast(both, _of(FLOAT)))


def dot_pairs(a: Vector, b: Vector, total: Vector) -> Vector:
    """`total` plus the products of the two pairs of bf16 in each lane."""
    a, b = (writing.builder.bitcast(x.value, _of(_Bfloat(), 2)) for x in (a, b))
    return Vector(intrinsic("x86.avx512bf16.dpbf16ps.512", _of(FLOAT), total.value, a, b))


class Pointer(Value):
    """Offsets count elements. Vectors are float32 whatever is stored, except that float64 stays so."""

    def __init__(self, value: Any, dtype: torch.dtype = torch.float32) -> None:
        self.dtype, (self.element, self.suffix) = dtype, _ELEMENTS[dtype]
        kind = self.element.as_pointer()
        self.value = writing.builder.inttoptr(value, kind) if value.type == WORD else value

    def __add__(self, offset: Any) -> "Pointer":
        return Pointer(writing.builder.gep(self.value, [word(offset)]), self.dtype)

    @property
    def address(self) -> Int:
        return Int(writing.builder.ptrtoint(self.value, WORD))

    def holding(self, dtype: torch.dtype) -> "Pointer":
        return Pointer(writing.builder.bitcast(self.value, _ELEMENTS[dtype][0].as_pointer()), dtype)

    def is_given(self) -> Condition:
        return self.address != 0

    def __getitem__(self, offset: Any) -> Any:
        """One integer, or one float in every lane."""
        scalar = writing.builder.load((self + offset).value)
        return Int(scalar) if self.dtype is torch.int64 else self._widened(broadcast(scalar, current().lanes))

    def __setitem__(self, offset: Any, value: Any) -> None:
        """One integer, or a vector's first lane."""
        if self.dtype is torch.int64:
            writing.builder.store(word(value), (self + offset).value)
        else:
            writing.builder.store(
                writing.builder.extract_element(self._narrowed(value), INT32(0)), (self + offset).value
            )

    def _widened(self, stored: Any) -> Vector:
        builder = writing.builder
        if self.dtype is torch.bfloat16:
            stored = builder.bitcast(builder.shl(builder.zext(stored, _of(INT32)), _filled(INT32, 16)), _of(FLOAT))
        elif self.dtype is torch.uint8:
            stored = builder.sitofp(builder.zext(stored, _of(INT32)), _of(FLOAT))
        return Vector(stored)

    def _narrowed(self, x: Vector) -> Any:
        if self.dtype is torch.uint8:
            return writing.builder.trunc(writing.builder.fptosi(x.value, _of(INT32)), _of(BYTE))
        return _to_bfloat(x) if self.dtype is torch.bfloat16 else x.value

    def _vector_at(self, offset: Any) -> Any:
        return writing.builder.bitcast((self + offset).value, _of(self.element).as_pointer())

    def load(self, offset: Any = 0, mask: Condition | None = None) -> Vector:
        """Lanes outside the mask are not touched, and read as zero."""
        kind, address, size = _of(self.element), self._vector_at(offset), self.dtype.itemsize
        if mask is None:
            return self._widened(writing.builder.load(address, align=size))
        name = f"masked.load.v{current().lanes}{self.suffix}.p0"
        return self._widened(intrinsic(name, kind, address, INT32(size), mask.value, ir.Constant(kind, None)))

    def store(self, offset: Any, x: Vector, mask: Condition | None = None) -> None:
        stored, address, size = self._narrowed(x), self._vector_at(offset), self.dtype.itemsize
        if mask is None:
            writing.builder.store(stored, address, align=size)
        else:
            name = f"masked.store.v{current().lanes}{self.suffix}.p0"
            intrinsic(name, ir.VoidType(), stored, address, INT32(size), mask.value)

    def accumulate(self, offset: Any, x: Vector) -> None:
        self.store(offset, self.load(offset) + x)

    def fill(self, count: Any, value: Vector) -> None:
        """In whole vectors."""
        for offset in loop(0, count, current().lanes):
            self.store(offset, value)

    def prefetch(self, offset: Any = 0, nearest: bool = False) -> None:
        """Into the second-level cache, or the `nearest`."""
        address = writing.builder.bitcast((self + offset).value, BYTE.as_pointer())
        reading, data = INT32(0), INT32(1)
        intrinsic("prefetch.p0", ir.VoidType(), address, reading, INT32(3 if nearest else 2), data)


def either_pointer(condition: Condition, yes: Pointer, no: Pointer) -> Pointer:
    return Pointer(writing.builder.select(condition.value, yes.value, no.value), yes.dtype)
