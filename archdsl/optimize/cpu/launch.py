"""Compiles kernels, caches them on disk, and runs them on PyTorch's own OpenMP threads.

A second thread pool would spin against PyTorch's for the same cores, so Numba's is never started.
"""

import ctypes
import hashlib
import inspect
import struct
import threading
from array import array
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...files import cache_folder

# The kinds of argument, beside `int` and `float`. A tensor is passed as its address, and None as a null pointer.
Floats: Any = types.CPointer(types.float32)
Bytes: Any = types.CPointer(types.uint8)
Words: Any = types.CPointer(types.int64)

MAX_WORDS, MAX_REALS = 40, 2
# Below this many values, waking the other threads costs more than they save.
WORTH_SHARING = 16_384

_compiling = threading.RLock()
_local = threading.local()
_OPTIONS = {"error_model": "numpy", "_nrt": False}

inlined = numba.njit(inline="always", **_OPTIONS)


@cache
def _parallel() -> Any:
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry:
        entry.argtypes, entry.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return entry


def is_available() -> bool:
    """Whether PyTorch's OpenMP runtime can be reached. It can't on Windows."""
    return _parallel() is not None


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
        self.layout = struct.Struct(f"3q{words}q{8 * (MAX_WORDS - words)}x{self.reals}d{8 * (MAX_REALS - self.reals)}x")

    def __call__(self, workers: int, *arguments: Any) -> None:
        values = list(arguments)
        for index in self.pointers:
            tensor = values[index]
            values[index] = 0 if tensor is None else tensor.data_ptr()
        job = _Job()
        self.layout.pack_into(job, 0, self.address, workers, 0, *values)
        if workers == 1:
            _serial()(job)
        else:
            # Always the full team: OpenMP would end and restart threads whenever its size changed.
            _parallel()(_work.address, job, torch.get_num_threads(), 0)


_Job = ctypes.c_int64 * (3 + MAX_WORDS + MAX_REALS)


@cache
def _serial() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_work.address)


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
def _claim_worker(typing: Any, job: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = ir.IntType(64)
        return builder.atomic_rmw("add", builder.gep(values[0], [word(2)]), word(1), "monotonic")

    return types.int64(job), generate


@intrinsic
def _run_worker(typing: Any, job: Any, worker: Any) -> Any:
    """Passes every slot of the job. In the C calling convention a function ignores those that it doesn't declare."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word = ir.IntType(64)
        slots = [builder.load(builder.gep(values[0], [word(i)])) for i in range(3 + MAX_WORDS + MAX_REALS)]
        reals = [builder.bitcast(slot, ir.DoubleType()) for slot in slots[-MAX_REALS:]]
        _invoke(builder, slots[0], [values[1], slots[1], *slots[3:-MAX_REALS], *reals])

    return types.void(job, worker), generate


@Routine
def _work(job: Words) -> None:
    """What each thread runs. A worker's share is fixed, so the result doesn't depend on which thread takes it."""
    worker = _claim_worker(job)
    while worker < job[1]:
        _run_worker(job, worker)
        worker = _claim_worker(job)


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


def scratch(values: int) -> torch.Tensor:
    """Memory for the length of one launch. It is kept, because fresh pages are slow and cold."""
    held = getattr(_local, "scratch", None)
    if held is None or held.numel() < values:
        held = _local.scratch = torch.empty(values, dtype=torch.float32, device="cpu")
    return held
