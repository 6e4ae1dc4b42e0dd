"""Compiles kernels, caches them on disk, and runs them on PyTorch's own OpenMP threads.

A second thread pool would spin against PyTorch's for the same cores, so Numba's is never started.
"""

import ctypes
import hashlib
import inspect
import struct
import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...support.files import cache_folder

# The kinds of argument, beside `int` and `float`. A tensor is passed as its address, and None as a null pointer.
Floats: Any = types.CPointer(types.float32)
Bytes: Any = types.CPointer(types.uint8)
Words: Any = types.CPointer(types.int64)

MAX_WORDS, MAX_REALS = 40, 2
# Below this many values, waking the other threads costs more than they save.
WORTH_SHARING = 16_384


class _Local(threading.local):
    scratch: torch.Tensor | None = None
    listener: Callable[..., None] | None = None


_local = _Local()
_compiling = threading.RLock()
_OPTIONS = {"error_model": "numpy", "_nrt": False}

inlined = numba.njit(inline="always", **_OPTIONS)


class _OpenMP(NamedTuple):
    parallel: Any
    thread_number: int  # this and the next are the addresses of functions
    team_size: int


@cache
def _openmp() -> _OpenMP:
    library = ctypes.CDLL(torch._C.__file__)
    parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    queries = library.omp_get_thread_num, library.omp_get_num_threads
    return _OpenMP(
        parallel(("GOMP_parallel", library)), *(ctypes.cast(query, ctypes.c_void_p).value or 0 for query in queries)
    )


@cache
def is_available() -> bool:
    """Whether PyTorch's OpenMP runtime can be reached. It can't on Windows."""
    return hasattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel")


@cache
def version() -> str:
    """Changes with any kernel. Numba itself notices changes only in a function's own file."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


class Routine:
    """A function with a C signature, compiled on first use. Kernels `call` it by its address.

    Calling by address compiles it once, where Numba would optimise it again inside every caller.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]

    @cached_property
    def _compiled(self) -> Any:
        kinds = [{int: types.int64, float: types.float64}.get(kind, kind) for kind in self.kinds]
        with _compiling:
            before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder(f"kernels-{version()}"))
            try:
                return numba.cfunc(types.void(*kinds), cache=True, **_OPTIONS)(self.function)
            finally:
                numba.config.CACHE_DIR = before

    @cached_property
    def address(self) -> int:
        return self._compiled.address


class Kernel(Routine):
    """A routine that each of several workers runs. Its first two parameters are `worker` and `workers`.

    Parameters of type `float` come last.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        self.reals = self.kinds.count(float)
        words = len(self.kinds) - 2 - self.reals
        self.pointers = [index for index, kind in enumerate(self.kinds[2:]) if kind not in (int, float)]
        self.layout = struct.Struct(
            f"{ARGUMENTS}q{words}q{8 * (MAX_WORDS - words)}x{self.reals}d{8 * (MAX_REALS - self.reals)}x"
        )

    def __call__(self, workers: int, *arguments: Any) -> None:
        values = list(arguments)
        for index in self.pointers:
            tensor = values[index]
            values[index] = 0 if tensor is None else tensor.data_ptr()
        job, (parallel, *queries) = _Job(), _openmp()
        self.layout.pack_into(job, 0, self.address, workers, *queries, *values)
        # The full team or none of it: OpenMP would end and restart threads whenever the team's size changed.
        threads = torch.get_num_threads() if workers > 1 else 1
        parallel(_work.address, job, threads, 0)
        if _local.listener:
            _local.listener(partial(parallel, _work.address, job, threads, 0), arguments)


# The words of a job, before the kernel's arguments.
KERNEL, WORKERS, THREAD_NUMBER, TEAM_SIZE, ARGUMENTS = range(5)
_Job = ctypes.c_int64 * (ARGUMENTS + MAX_WORDS + MAX_REALS)


def _invoke(builder: Any, address: Any, values: list[Any]) -> None:
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.call(builder.inttoptr(address, kind.as_pointer()), values)


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the routine at `address` with a tuple of pointers and integers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        items = [builder.extract_value(values[1], index) for index in range(len(arguments))]
        word = ir.IntType(64)
        _invoke(builder, values[0], [builder.zext(v, word) if isinstance(v.type, ir.IntType) else v for v in items])

    return types.void(types.int64, arguments), generate


@intrinsic
def _ask(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(ir.IntType(32), []).as_pointer()), [])

    return types.int32(address), generate


@intrinsic
def _run_worker(typing: Any, job: Any, worker: Any) -> Any:
    """Passes every slot of the job. In the C calling convention a function ignores those that it doesn't declare."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word = ir.IntType(64)
        slots = [builder.load(builder.gep(values[0], [word(i)])) for i in range(ARGUMENTS + MAX_WORDS + MAX_REALS)]
        reals = [builder.bitcast(slot, ir.DoubleType()) for slot in slots[-MAX_REALS:]]
        _invoke(builder, slots[KERNEL], [values[1], slots[WORKERS], *slots[ARGUMENTS:-MAX_REALS], *reals])

    return types.void(job, worker), generate


@Routine
def _work(job: Words) -> None:
    """What each thread runs. A worker keeps to one thread, whose cache has its rows from the last kernel."""
    for worker in range(_ask(job[THREAD_NUMBER]), job[WORKERS], _ask(job[TEAM_SIZE])):
        _run_worker(job, numba.int64(worker))


@inlined
def share(total: int, worker: int, workers: int) -> tuple[int, int]:
    """The range of `total` items that falls to a worker."""
    return total * worker // workers, total * (worker + 1) // workers


class Table:
    """Whole numbers, such as addresses, that a kernel takes as `Words`."""

    def __init__(self, words: list[int]) -> None:
        self.words = array("q", words)

    def data_ptr(self) -> int:
        return self.words.buffer_info()[0]


def workers_for(values: int) -> int:
    return max(1, min(torch.get_num_threads(), values // WORTH_SHARING))


@contextmanager
def listening(listener: Callable[..., None]) -> Iterator[None]:
    """Tell `listener` of each launch on this thread: how to repeat it, and the arguments that must live until then."""
    _local.listener = listener
    try:
        yield
    finally:
        _local.listener = None


def release_scratch() -> None:
    _local.scratch = None


def scratch(values: int) -> torch.Tensor:
    """Memory for the length of one launch. It is kept, because fresh pages are slow and cold."""
    held = _local.scratch
    if held is None or held.numel() < values:
        held = _local.scratch = torch.empty(values, dtype=torch.float32, device="cpu")
    return held
