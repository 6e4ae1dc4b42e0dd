"""Nodes that the front ends and the passes put in a graph. These bodies are what they mean."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def keeping_type(op: Callable[[Any, Any], Tensor], input: Tensor, other: Any) -> Tensor:
    """What an in-place op such as `+=` leaves in its first operand."""
    return op(input, other).to(input.dtype)


def after_padding(
    function: Callable[..., Tensor], pad: Sequence[int], fill: Any, input: Tensor, *arguments: Any, **named: Any
) -> Tensor:
    return function(F.pad(input, list(pad), value=fill), *arguments, **named)


def in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x`, dense in memory with its axes in this order from the outermost in."""
    permuted = x.permute(tuple(order))
    return (
        x
        if permuted.is_contiguous()
        else permuted.contiguous().permute([order.index(axis) for axis in range(len(order))])
    )


def copy_in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    return in_order(x, order).clone()


def means(kinds: Sequence[Tensor], axes: tuple[int, ...]) -> Tensor:
    return torch.stack([kind.mean(axes) for kind in kinds], 1)


def average(kinds: Sequence[Tensor]) -> Tensor:
    return reduce(add, kinds) * (1 / len(kinds))


def weighted_sum(kinds: Sequence[Tensor], weights: Tensor, rank: int) -> Tensor:
    """With a weight for each image and kind."""
    return reduce(add, (kind * weights[(slice(None), index, *[None] * (rank - 1))] for index, kind in enumerate(kinds)))
