"""Reading files on worker threads. Pillow and hashlib let go of the GIL while they work."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

WORKERS = min(16, os.cpu_count() or 1)
CHUNK = 256


def in_order(work: Callable[[Any], T], tasks: Iterable[Any]) -> Iterator[T]:
    """`map` on worker threads, only a few tasks ahead."""
    with ThreadPoolExecutor(WORKERS) as pool:
        pending: deque[Any] = deque()
        for task in tasks:
            pending.append(pool.submit(work, task))
            if len(pending) > WORKERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def for_each(work: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """For many small tasks, which go to the threads in chunks."""
    size = min(CHUNK, len(items) // WORKERS + 1)
    chunks = (items[start : start + size] for start in range(0, len(items), size))
    return [result for results in in_order(lambda chunk: list(map(work, chunk)), chunks) for result in results]
