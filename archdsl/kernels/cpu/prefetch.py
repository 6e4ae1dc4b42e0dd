"""Fetching the next block from memory while the matrix product works on this one.

A kernel lists the cache lines that it will need in a queue, and the product prefetches one at each step.
Left to itself the CPU would idle on memory between products, and leave memory idle during them.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .launch import Floats, Words, inlined
from .simd import LANES, WORD, address_of, define, prefetch_address

# A queue's words: how many lines have been fetched, the index of the last, and then their addresses.
FETCHED, LAST, LINES = range(3)
# More than this would push the block in hand out of the second-level cache.
CAPACITY = 8192
# How far ahead, in floats, a kernel with no product prefetches as it streams.
STREAM = 1024


@intrinsic
def _allocate(typing: Any) -> Any:
    return define(types.CPointer(types.int64), [], lambda b: cgutils.alloca_once(b, WORD, size=LINES + CAPACITY))


@inlined
def clear(queue: Words) -> None:
    # The first entry is the queue itself, so that there is always a last one to repeat.
    queue[FETCHED], queue[LAST], queue[LINES] = 0, 0, address_of(queue)


@inlined
def new_queue() -> Words:
    queue = _allocate()
    clear(queue)
    return queue


@inlined
def want(queue: Words, start: Floats, floats: int, runs: int, step: int) -> None:
    """Queue `runs` runs of `floats` values, `step` apart."""
    last, lines = queue[LAST], (floats + LANES - 1) // LANES
    for run in range(runs):
        count, first = min(lines, CAPACITY - 1 - last), address_of(start) + 4 * run * step
        for line in range(count):
            queue[LINES + last + 1 + line] = first + 4 * LANES * line
        last += count
    queue[LAST] = last


class Fetcher:
    """Writes the code that drains a queue inside a loop."""

    def __init__(self, builder: Any, queue: Any) -> None:
        self.builder, self.queue = builder, queue
        self.fetched, self.last = (builder.load(builder.gep(queue, [WORD(word)])) for word in (FETCHED, LAST))

    def fetch(self, index: Any) -> None:
        builder = self.builder
        line = builder.add(self.fetched, index)
        line = builder.select(builder.icmp_signed("<", line, self.last), line, self.last)
        prefetch_address(builder, builder.load(builder.gep(self.queue, [builder.add(line, WORD(LINES))])))

    def advance(self, count: Any) -> None:
        self.builder.store(self.builder.add(self.fetched, count), self.builder.gep(self.queue, [WORD(FETCHED)]))
