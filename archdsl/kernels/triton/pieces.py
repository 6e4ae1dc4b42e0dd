"""The pieces of a concatenation that is never made: how a kernel's programs find their channels in them."""

from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import accumulate, groupby
from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS = tl.constexpr(128), tl.constexpr(32)
# Every launch takes this many pointers, so that one compiled kernel serves any number of pieces.
SLOTS = tl.constexpr(16)
WIDEST_LOAD = 8  # values of 16 bits


class Group(NamedTuple):
    """The pieces of one launch."""

    slots: tuple[Tensor, ...]
    tiles: Tensor


class Pieces:
    """Channels-last maps that differ only in their channels and types.

    Each is cut into tiles of COLUMNS channels. A tile's row in `tiles` holds its piece's slot, its own number in
    the piece, and the piece's width and first channel. The last two count `unit` channels, from which the compiler
    learns how wide a load may be.
    """

    def __init__(self, maps: Sequence[Tensor]) -> None:
        self.maps = maps
        widths = tuple(piece.shape[1] for piece in maps)
        self.rows, self.channels = maps[0].numel() // widths[0], sum(widths)
        self.row_tiles = triton.cdiv(self.rows, ROWS.value)
        self.unit = gcd(WIDEST_LOAD, *widths)
        self.units = self.channels // self.unit
        self.tiles, self.spans = _plan(widths, tuple(piece.dtype for piece in maps), self.unit, maps[0].device)

    def groups(self) -> Iterator[Group]:
        for pieces, tiles in self.spans:
            own = tuple(self.maps[pieces])
            yield Group(own + own[:1] * (SLOTS.value - len(own)), self.tiles[tiles])

    def new_empty(self) -> Tensor:
        """A tensor like their concatenation."""
        first, dtype = self.maps[0], reduce(torch.promote_types, {piece.dtype for piece in self.maps})
        shape = len(first), self.channels, *first.shape[2:]
        return torch.empty(shape, dtype=dtype, device=first.device, memory_format=torch.channels_last)


@cache  # never dropped, as a CUDA graph may hold the table's address
def _plan(
    widths: tuple[int, ...], dtypes: tuple[torch.dtype, ...], unit: int, device: torch.device
) -> tuple[Tensor, list[tuple[slice, slice]]]:
    """The table of tiles, and for each launch its pieces, which are of one type, and its tiles."""
    offsets = list(accumulate(widths, initial=0))
    tiles: list[tuple[int, ...]] = []
    spans = []
    for _, alike in groupby(range(len(widths)), dtypes.__getitem__):
        indices = list(alike)
        for start in range(0, len(indices), SLOTS.value):
            group, first_tile = indices[start : start + SLOTS.value], len(tiles)
            for slot, index in enumerate(group):
                numbers = range(triton.cdiv(widths[index], COLUMNS.value))
                tiles += [(slot, number, widths[index] // unit, offsets[index] // unit) for number in numbers]
            spans.append((slice(group[0], group[-1] + 1), slice(first_tile, len(tiles))))
    return torch.tensor(tiles, device=device), spans


@triton.jit
def own_columns(tiles: tl.tensor, UNIT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's channels within its piece, and that piece's width and first channel."""
    tile = tiles + 4 * tl.program_id(1)
    column = tl.load(tile + 1) * COLUMNS + tl.arange(0, COLUMNS)
    return column, tl.load(tile + 2) * UNIT, tl.load(tile + 3) * UNIT


@triton.jit
def own_piece(slots: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    wanted, piece = tl.load(tiles + 4 * tl.program_id(1)), slots[0]
    for slot in tl.static_range(1, SLOTS):
        if wanted == slot:
            piece = slots[slot]
    return piece
