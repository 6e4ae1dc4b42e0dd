"""Tensors whose values stand in the spec: as nested lists, or packed into a string."""

import base64
import lzma
import struct
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Annotated, Any, NamedTuple

from ..diagnostics import error
from ..ir import dims_text
from .arguments import Rule
from .code import Call, Setting, helper

MAX_PACKED = 2**22  # values
Values = Annotated[
    Any, Rule("a number, nested lists of numbers, or packed values", lambda v: type(v) in (int, float, tuple, str))
]

UNPACK = helper('''
def unpack(text: str, kind: str, shape: tuple[int, ...]) -> Tensor:
    """Little-endian 32-bit numbers, compressed with xz and written in base64."""
    import base64
    import lzma
    import struct

    data = lzma.decompress(base64.b64decode(text))
    return torch.tensor(struct.unpack(f"<{len(data) // 4}{kind}", data)).view(shape)
''')


UNLOADED = helper('''
def unloaded(shape: tuple[int, ...]) -> Tensor:
    """Stands for values that only a checkpoint has, and spoils any result without them."""
    return torch.full(shape, torch.nan)
''')


def pack(numbers: Sequence[float], whole: bool) -> str:
    data = struct.pack(f"<{len(numbers)}{'i' if whole else 'f'}", *numbers)
    return base64.b64encode(lzma.compress(data)).decode()


@lru_cache(maxsize=64)
def _packed_range(text: str, count: int, kind: str) -> tuple[float, float]:
    if count > MAX_PACKED:
        raise error("limit", f"a packed tensor has at most {MAX_PACKED:,} values")
    try:
        reader = lzma.LZMADecompressor(memlimit=2**27)
        numbers = struct.unpack(f"<{count}{kind}", reader.decompress(base64.b64decode(text), 4 * count + 1))
        if not reader.eof or reader.unused_data:
            raise ValueError
    except (ValueError, lzma.LZMAError, struct.error):
        raise error("argument", f"this string doesn't hold {count:,} packed values") from None
    return min(numbers), max(numbers)


def _flattened(values: Any) -> tuple[tuple[int, ...], list[Any]]:
    """The shape of nested lists, and their items."""
    dims, items = [], [values]
    while all(type(item) is tuple and item and len(item) == len(items[0]) for item in items):
        dims.append(len(items[0]))
        items = [inner for item in items for inner in item]
    return tuple(dims), items


def _floats(values: Any) -> Any:
    return tuple(map(_floats, values)) if type(values) is tuple else float(values)


class Literal(NamedTuple):
    dims: tuple[int, ...]
    least: float
    most: float
    call: Call  # that makes the tensor


def literal(values: Any, shape: int | tuple[int, ...] | None, whole: bool) -> Literal:
    shape = (shape,) if isinstance(shape, int) else shape
    if type(values) is str:
        if shape is None:
            raise error("argument", "packed values need a shape")
        kind = "i" if whole else "f"
        call = Call(UNPACK, Setting("text", values), Setting("kind", kind), Setting("shape", shape))
        return Literal(shape, *_packed_range(values, prod(shape), kind), call)
    dims, items = _flattened(values)
    if not all(type(item) in ((int,) if whole else (int, float, bool)) for item in items):
        raise error("argument", f"these must be {'whole ' if whole else ''}numbers, in lists of equal length")
    if shape is not None and len(items) not in (1, prod(shape)):
        raise error("argument", f"{len(items):,} values don't fill the shape {dims_text(shape)}")
    values = values if whole else _floats(values)
    if shape is None or shape == dims:
        call = Call("torch.tensor", Setting("values", values))
    elif len(items) == 1:
        call = Call("torch.full", Setting("shape", shape), Setting("value", items[0] if whole else float(items[0])))
    else:
        call = Call("torch.reshape", Call("torch.tensor", Setting("values", values)), Setting("shape", shape))
    return Literal(dims if shape is None else shape, min(items), max(items), call)
