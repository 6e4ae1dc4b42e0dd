"""Copying batches to a GPU while it works on the ones before."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T")

# Python waits for the GPU once it is this many batches ahead, as each holds pinned memory and the GPU's.
MOST_AHEAD = 2


def copied_ahead(batches: Iterable[T], device: torch.device) -> Iterator[T]:
    """Each batch on `device`. A batch is a CPU tensor, or tuples, lists and dicts of them."""
    if device.type != "cuda":
        yield from (tree_map_only(Tensor, lambda tensor: tensor.to(device), batch) for batch in batches)
        return
    copying = _copy_stream(device)
    in_use: deque[torch.cuda.Event] = deque()
    for batch in batches:
        if len(in_use) == MOST_AHEAD:
            in_use.popleft().synchronize()
        # The steps before are only queued, so on a stream of its own this copy runs beside them.
        with torch.cuda.stream(copying):
            copy = tree_map_only(Tensor, lambda tensor: tensor.pin_memory().to(device, non_blocking=True), batch)
        working = torch.cuda.current_stream(device)
        working.wait_stream(copying)
        for leaf in tree_leaves(copy):
            if isinstance(leaf, Tensor):
                leaf.record_stream(working)  # or a later copy could take its memory while a step still reads it
        yield copy
        in_use.append(working.record_event())


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all epochs, since the allocator keeps separate blocks for each stream."""
    return torch.cuda.Stream(device)
