"""Memory that is kept between calls, because fresh pages are slow to fault in."""

import ctypes
import mmap
import threading
import weakref

import torch
from torch import Tensor

HUGE_PAGE = 2**21
ARENA = 16 * HUGE_PAGE


def allocate(size: int) -> Tensor:
    block = torch.empty(size, dtype=torch.uint8, device="cpu")
    if size >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        _advise_huge_pages(block.data_ptr(), size)
    return block


def _advise_huge_pages(address: int, size: int) -> None:
    """Kernels stride across many pages at once, more than the CPU remembers addresses for."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), mmap.MADV_HUGEPAGE)


class _Arena(threading.local):
    rest: Tensor | None = None


_arena = _Arena()


def for_constant(size: int) -> Tensor:
    """Most weights are smaller than a huge page, so they are cut from a common block, which lasts as long as any."""
    if size > ARENA // 4:
        return allocate(size)
    if _arena.rest is None or _arena.rest.numel() < size:
        block = allocate(ARENA)
        _arena.rest = block[-block.data_ptr() % HUGE_PAGE :]
    own, _arena.rest = _arena.rest[:size], _arena.rest[size:]
    return own


class _Workspace(threading.local):
    block: Tensor | None = None


_workspace = _Workspace()
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


def workspace(size: int) -> Tensor:
    """This thread's memory for the length of one call."""
    if _workspace.block is None or _workspace.block.numel() < size:
        _workspace.block = None  # so that the two never exist together
        _workspace.block = allocate(size)
    return _workspace.block


class Pool:
    """Lends memory that must last from a forward pass to its backward pass. It keeps one spare block."""

    def __init__(self) -> None:
        self.spare: list[Tensor] = []
        _pools.add(self)

    def lend(self, size: int) -> Tensor:
        """The block comes back when the tensor and all its views are gone."""
        try:
            block: Tensor | None = self.spare.pop()
        except IndexError:
            block = None
        if block is None or block.numel() < size:
            del block
            block = allocate(size)
        loan = block.numpy()[:size]
        weakref.finalize(loan, self.spare.__setitem__, slice(None), [block]).atexit = False
        return torch.from_numpy(loan)


def release() -> None:
    """Give back all that is kept and not in use."""
    _workspace.block = _arena.rest = None
    for pool in list(_pools):
        pool.spare.clear()
