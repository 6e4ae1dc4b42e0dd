"""Runs a list of launches on PyTorch's own OpenMP threads, with one call for the whole list.

A second pool of threads would spin against PyTorch's for the same cores. Only where its OpenMP runtime can't be
reached, as on Windows, do Python's threads stand in.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from .jit import Code, Count, Floats, Routine, Words, Worker, read, size_of
from .scalars import loop, when

_Query = ctypes.CFUNCTYPE(ctypes.c_int)
_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Launch(NamedTuple):
    kernel: Code
    job: Words
    workers: Count
    waits: Count  # whether all threads meet afterwards


class _Call(NamedTuple):
    launches: Words
    length: Count
    scratch: Floats
    scratch_each: Count
    thread_number: Code
    thread_count: Code
    barrier: Code


@Routine
def _work(table: Words) -> None:
    """What each thread runs. A worker keeps to one thread, whose cache has its rows from the last kernel."""
    call = read(_Call, table)
    thread, threads = call.thread_number() % 2**32, call.thread_count() % 2**32  # these return a C int
    for index in loop(call.length):
        launch = read(Launch, call.launches + index * size_of(Launch))
        for number in loop(thread, launch.workers, threads):
            launch.kernel(launch.job, Worker(number, launch.workers, call.scratch + thread * call.scratch_each))
        with when(launch.waits != 0):
            call.barrier()


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def _openmp() -> tuple[Callable[..., None], list[int]] | None:
    library = ctypes.CDLL(torch._C.__file__)
    names = "omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier"
    if not all(hasattr(library, name) for name in (*names, "GOMP_parallel")):
        return None
    parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    return parallel(("GOMP_parallel", library)), [_address(getattr(library, name)) for name in names]


def _table(*words: int) -> Any:
    return (ctypes.c_int64 * len(words))(*words)


def run(launches: int, length: int, scratch: int, scratch_each: int, threads: int) -> None:
    """`launches` and `scratch` are addresses."""
    if openmp := _openmp():
        parallel, queries = openmp
        parallel(_work(), _table(launches, length, scratch, scratch_each, *queries), threads, 0)
        return
    barrier, work = threading.Barrier(threads), _Work(_work())

    def member(number: int) -> None:
        queries = _Query(lambda: number), _Query(lambda: threads), _Query(barrier.wait)
        work(_table(launches, length, scratch, scratch_each, *map(_address, queries)))

    # None runs on this thread, where an interrupt in a callback would leave the others waiting for ever.
    members = [threading.Thread(target=member, args=(number,)) for number in range(threads)]
    for thread in members:
        thread.start()
    try:
        for thread in members:
            thread.join()
    finally:
        for thread in members:  # they are still using the caller's memory
            thread.join()
