"""The device, its precision and its memory."""

import copy
import ctypes
import os
import platform
import textwrap
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..diagnostics import error, suggest

PRECISIONS = {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SPELLINGS = {"fp32": "float32", "bfloat16": "bf16", "float16": "fp16"}
# On a CPU, bf16 must gain this much to be worth its rounding.
BF16_MARGIN = 1.15


def every_device() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or [str(device_named(None))]


def choose_device(name: str | None) -> torch.device:
    if (device := device_named(name)).type == "cuda":
        torch.cuda.set_device(device)
    return device


def device_named(name: str | None) -> torch.device:
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(str(name))
        if device.type not in ("cpu", "cuda", "mps"):
            raise RuntimeError
    except RuntimeError:
        raise error("device", f"there is no device {name!r}", hint="use cpu, cuda, cuda:N or mps") from None
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= torch.cuda.device_count():
            raise error("device", f"there is no cuda:{index}: PyTorch sees {torch.cuda.device_count()} GPUs")
        device = torch.device("cuda", index)
    elif device.type == "mps" and not torch.backends.mps.is_available():
        raise error("device", "mps is not available on this machine")
    return device


def precision_named(name: str) -> str:
    name = SPELLINGS.get(name, name)
    if name != "auto" and name not in PRECISIONS:
        raise error("precision", f"there is no precision {name!r}", hint=suggest(name, ["auto", *PRECISIONS]))
    return name


def best_precision(model: nn.Module, x: Tensor, identity: str) -> str:
    """Mixed precision where the hardware gains from it. On a CPU that depends on the network, so it is timed."""
    if x.is_cuda:
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp16" if torch.cuda.get_device_capability(x.device) >= (7, 0) else "float32"
    if not (x.is_cpu and torch.cpu._is_avx512_bf16_supported()):
        return "float32"
    from ..fastpath import tuning  # it loads LLVM, which scoring a few images can do without

    def trials() -> tuning.Trials:
        twin = copy.deepcopy(model)

        def forward(precision: str) -> Tensor:
            with autocast(x.device, precision):
                return twin(x)

        return {
            name: tuning.with_backward(partial(forward, name), list(twin.parameters())) for name in ("float32", "bf16")
        }

    return tuning.choose(f"precision of {identity} on {tuple(x.shape)}", x.device, trials, BF16_MARGIN)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    mixed = precision != "float32"
    # A CUDA graph can't hold autocast's cache of cast weights.
    return torch.autocast(device.type, PRECISIONS[precision] if mixed else None, mixed, cache_enabled=False)


@contextmanager
def tuned_process() -> Iterator[None]:
    """Process-wide settings that speed up any PyTorch training, for as long as it lasts."""
    glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    trim_threshold, mmap_threshold = -1, -3
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    if glibc:
        # By default glibc hands each large tensor back to the system, and the next one faults every page in again.
        glibc.mallopt(trim_threshold, 2**31 - 1)
        glibc.mallopt(mmap_threshold, 2**30)
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
        if glibc:
            # These can't be read or unset. They get the values that glibc itself moves to once large blocks are freed.
            glibc.mallopt(trim_threshold, 2**26)
            glibc.mallopt(mmap_threshold, 2**25)
            glibc.malloc_trim(0)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch, and give the caller its own random state back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        yield


def is_out_of_memory(problem: Exception) -> bool:
    """The CPU's allocator, CUDA itself and its libraries raise a plain RuntimeError."""
    signs = ("can't allocate memory", "out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    if isinstance(problem, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(problem, RuntimeError) and any(sign in str(problem) for sign in signs)


def cause(problem: Exception) -> str:
    """A failure in a few words."""
    if is_out_of_memory(problem):
        return "out of memory"
    return textwrap.shorten(str(problem).strip().partition("\n")[0], 160) or type(problem).__name__


@contextmanager
def advising_on_memory(batch: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as problem:
        if isinstance(problem, torch.AcceleratorError) and not is_out_of_memory(problem):
            # After an illegal address or a failed assertion, CUDA refuses all further work from this process.
            advice = "a run's last checkpoint is kept for --resume; if it happens again, train with --no-optimize"
            raise error("device", f"the GPU failed ({cause(problem)})", hint=advice) from None
        if not is_out_of_memory(problem):
            raise
        hint = f"try --batch {batch // 2}, or keep the batch and split it with --set train.accumulate=2"
        raise error("memory", f"out of memory with a batch of {batch}", hint=hint if batch > 1 else None) from None
