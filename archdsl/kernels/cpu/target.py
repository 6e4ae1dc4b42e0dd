"""The CPU that kernels are compiled for."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch
from llvmlite import binding


class Target(NamedTuple):
    name: str
    triple: str
    cpu: str
    features: str
    lanes: int  # floats in a vector
    registers: int  # vector registers
    cheap_masks: bool = False  # whether a masked load or store costs no more than a plain one
    bf16_dot: bool = False  # whether one instruction multiplies pairs of bf16 and adds them to floats


_X86 = binding.get_process_triple() if platform.machine().lower() in ("x86_64", "amd64") else "x86_64-unknown-linux-gnu"
_ARM = (
    binding.get_process_triple() if platform.machine().lower() in ("aarch64", "arm64") else "aarch64-unknown-linux-gnu"
)

AVX512 = Target("avx512", _X86, "x86-64-v4", "-prefer-256-bit", 16, 32, cheap_masks=True)
AVX512_BF16 = AVX512._replace(name="avx512-bf16", features="-prefer-256-bit,+avx512bf16", bf16_dot=True)
AVX2 = Target("avx2", _X86, "x86-64-v3", "", 8, 16)
SSE = Target("sse", _X86, "x86-64-v2", "", 4, 16)
NEON = Target("neon", _ARM, "generic", "+neon", 4, 32)

_chosen: ContextVar[Target | None] = ContextVar("target", default=None)


@cache
def runnable() -> tuple[Target, ...]:
    """The targets that this CPU can run, best first. ATEN_CPU_CAPABILITY holds us back as it does PyTorch."""
    machine = platform.machine().lower()
    if machine in ("aarch64", "arm64"):
        return (NEON,)
    if machine not in ("x86_64", "amd64"):
        return ()
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        has_bf16 = binding.get_host_cpu_features().get("avx512bf16")
        return (AVX512_BF16, AVX512, AVX2, SSE) if has_bf16 else (AVX512, AVX2, SSE)
    return (AVX2, SSE) if capability == "AVX2" else (SSE,)


def current() -> Target:
    return _chosen.get() or runnable()[0]


@contextmanager
def targeting(target: Target) -> Iterator[None]:
    token = _chosen.set(target)
    try:
        yield
    finally:
        _chosen.reset(token)


def in_vectors(count: int) -> int:
    """`count` floats, rounded up to whole vectors."""
    lanes = current().lanes
    return -(-count // lanes) * lanes
