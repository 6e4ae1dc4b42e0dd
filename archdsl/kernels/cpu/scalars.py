"""Integers, conditions and loops inside a kernel.

A kernel's Python function runs once, when it is compiled. Its operators then write LLVM instructions.
`for i in loop(n)` writes a loop whose body runs once in Python, and a plain `for` or `if` unrolls or specialises code.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

WORD, INT32 = ir.IntType(64), ir.IntType(32)


class _Writing(threading.local):
    builder: Any = None
    entry: Any = None  # writes to the function's first block, where LLVM looks for variables to keep in registers


writing = _Writing()


def intrinsic(name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    module, name = writing.builder.module, f"llvm.{name}"
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return writing.builder.call(module.globals.get(name) or ir.Function(module, kind, name), arguments, **options)


class Value:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __bool__(self) -> bool:
        raise TypeError("this is known only when the kernel runs: use `when` or `where`")


class Condition(Value):
    """One truth value, or one for each lane."""

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(writing.builder.and_(self.value, other.value))

    def __or__(self, other: "Condition") -> "Condition":
        return Condition(writing.builder.or_(self.value, other.value))

    def __invert__(self) -> "Condition":
        return Condition(writing.builder.not_(self.value))


def word(number: Any) -> Any:
    return number.value if isinstance(number, Value) else WORD(int(number))


def _arithmetic(instruction: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def apply(self: Any, other: Any) -> "Int":
        left, right = (other, self) if swapped else (self, other)
        return Int(getattr(writing.builder, instruction)(word(left), word(right)))

    return apply


def _comparison(sign: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: Condition(writing.builder.icmp_signed(sign, self.value, word(other)))


class Int(Value):
    """`//` and `%` are for numbers that aren't negative."""

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv"), _arithmetic("udiv", swapped=True)
    __mod__ = _arithmetic("urem")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")


def least(first: Any, *others: Any) -> Int:
    for other in others:
        first = Int(intrinsic("smin.i64", WORD, word(first), word(other)))
    return first


def most(first: Any, second: Any) -> Int:
    return Int(intrinsic("smax.i64", WORD, word(first), word(second)))


def choose(condition: Condition, yes: Any, no: Any) -> Int:
    return Int(writing.builder.select(condition.value, word(yes), word(no)))


def parts(total: Any, size: Any) -> Any:
    """How many parts of `size` cover `total`, in Python or in a kernel."""
    return (total + (size - 1)) // size


class Variable:
    """An integer or a vector that changes inside a loop or a branch."""

    def __init__(self, first: Any) -> None:
        self.kind = type(first) if isinstance(first, Value) else Int
        self.cell = writing.entry.alloca(word(first).type)
        self.set(first)

    def get(self) -> Any:
        return self.kind(writing.builder.load(self.cell))

    def set(self, value: Any) -> None:
        writing.builder.store(word(value), self.cell)

    def add(self, value: Any) -> None:
        self.set(self.get() + value)


@contextmanager
def repeating(condition: Callable[[], Condition]) -> Iterator[None]:
    """A while loop."""
    builder = writing.builder
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().value, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(end)


def loop(*bounds: Any) -> Iterator[Int]:
    """As `range`, with a positive step."""
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    index = Variable(start)
    with repeating(lambda: index.get() < stop):
        yield index.get()
        index.add(step)


def blocks(start: Any, stop: Any, size: Any) -> Iterator[tuple[Int, Int]]:
    """The start and the length of each block of a range."""
    for first in loop(start, stop, size):
        yield first, least(size, stop - first)


def when(condition: Condition) -> Any:
    """`with when(condition):` is an if."""
    return writing.builder.if_then(condition.value)


def either(condition: Condition) -> Any:
    """`with either(condition) as (yes, no):` is an if with an else, each entered by a `with` of its own."""
    return writing.builder.if_else(condition.value)
