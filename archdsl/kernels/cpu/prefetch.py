"""Fetching the next block from memory while a kernel computes on this one.

A kernel lists the cache lines that it will need in a queue, and its inner loop prefetches a few at each step.
Left to itself the CPU would idle on memory between blocks, and leave memory idle during them.
"""

from typing import Any

import torch
from llvmlite import ir

from .scalars import WORD, Variable, least, loop, parts, when, writing
from .vectors import LINE, Pointer, broadcast

# A queue's words: how many lines have been fetched, the index of the last, and then their addresses.
FETCHED, LAST, LINES = range(3)
# More than this would push the block in hand out of the second-level cache.
CAPACITY = 8192
AT_ONCE = 8  # addresses that one store writes
QUEUE_FLOATS = 2 * (LINES + CAPACITY + 4 * AT_ONCE)


def new_queue(memory: Pointer) -> Pointer:
    queue = memory.holding(torch.int64)
    clear(queue)
    return queue


def clear(queue: Pointer) -> None:
    # The first entry is the queue itself, so that there is always a last one to repeat.
    queue[FETCHED], queue[LAST], queue[LINES] = 0, 0, queue.address


def want(queue: Pointer, address: Any, length: Any, runs: Any, step: Any) -> None:
    """Queue `runs` runs of `length` bytes, `step` bytes apart."""
    builder, last = writing.builder, Variable(queue[LAST])
    offsets = ir.Constant(ir.VectorType(WORD, AT_ONCE), [LINE * line for line in range(AT_ONCE)])
    for run in loop(runs):
        first = address + run * step
        count = least(parts(first % LINE + length, LINE), CAPACITY - 1 - last.get())
        for line in loop(0, count, AT_ONCE):
            addresses = builder.add(broadcast((first + line * LINE).value, AT_ONCE), offsets)
            place = queue + (last.get() + line + (LINES + 1))
            builder.store(addresses, builder.bitcast(place.value, offsets.type.as_pointer()), align=8)
        last.add(count)
    queue[LAST] = last.get()


class Fetcher:
    """Drains a queue inside a loop."""

    def __init__(self, queue: Pointer) -> None:
        self.queue, self.fetched, self.last = queue, Variable(queue[FETCHED]), queue[LAST]

    def fetch(self, lines: int = 1) -> None:
        with when(self.fetched.get() <= self.last):
            for line in range(lines):
                index = least(self.fetched.get() + line, self.last) if line else self.fetched.get()
                Pointer(self.queue[index + LINES].value).prefetch()
            self.fetched.add(lines)

    def close(self) -> None:
        self.queue[FETCHED] = self.fetched.get()
