"""Placing rectangles side by side, with little room left over."""

from collections.abc import Sequence
from itertools import accumulate

Size = tuple[float, float]
Corner = tuple[float, float]  # right and down from the top left
NEIGHBOURS = 12  # a rectangle may go below one of this many before it
TRIES = 16


def packed(sizes: Sequence[Size]) -> list[Corner]:
    """The first rectangle takes the top left."""
    rest = range(1, len(sizes))
    orders = [[0, *rest], *([0, *sorted(rest, key=lambda i: -sizes[i][axis])] for axis in (0, 1))]
    heights = [height for _, height in sizes]
    stacks = {*accumulate(heights), *accumulate(heights[1:]), *(heights[0] + height for height in heights[1:])}
    limits = sorted({max(*heights, stack) for stack in stacks})
    limits = limits[:: 1 + len(limits) // TRIES]

    def cost(corners: list[Corner]) -> float:
        width, height = (max(at[axis] + size[axis] for at, size in zip(corners, sizes, strict=True)) for axis in (0, 1))
        return width * height * max(width / height / 1.6, height / width, 1) ** 0.3  # a strip suits no page

    return min((_leftmost(sizes, order, limit) for order in orders for limit in limits), key=cost)


def _leftmost(sizes: Sequence[Size], order: list[int], limit: float) -> list[Corner]:
    """Each goes as far left as it can without passing `limit` below."""
    corners: list[Corner] = [(0, 0)] * len(sizes)
    placed: list[tuple[float, float, float]] = []  # right, top and bottom
    for index in order:
        width, height = sizes[index]
        tops = [0, *(bottom for _, _, bottom in placed[-NEIGHBOURS:] if bottom + height <= limit + 1)]
        x, y = corners[index] = min(
            (max((right for right, top, bottom in placed if top < y + height and y < bottom), default=0), y)
            for y in tops
        )
        placed.append((x + width, y, y + height))
    return corners
