"""Replaying a whole step as one CUDA graph, which spares the GPU from waiting for Python to launch each kernel."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..support.garbage import uncollected

# These let libraries choose their kernels and the optimiser make its state, which a graph must not contain.
EAGER_STEPS = 3


class CudaGraph:
    """`step` on the current GPU, for arguments of one form. Tensors may be nested in tuples, lists and dicts."""

    def __init__(self, step: Callable[..., object]) -> None:
        self.step = step
        self.stream = torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: Sequence[Any] = ()

    def run_eagerly(self, *arguments: Any) -> None:
        """Run on the graph's own stream, as libraries keep a workspace for each."""
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                self.step(*arguments)
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

    def capture(self, *arguments: Any) -> None:
        """Record the step, which runs its Python but none of its kernels."""
        self.inputs = tree_map_only(Tensor, torch.zeros_like, arguments)
        graph = torch.cuda.CUDAGraph()
        # The graph's pool can't use the blocks that eager steps left in the allocator's cache.
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        # Unlike torch.cuda.graph, this restores the stream after a failure. Collecting another graph would be one.
        with uncollected(), torch.cuda.stream(self.stream), _capturing(graph):
            self.step(*self.inputs)
        self.graph = graph

    def fits(self, *arguments: Any) -> bool:
        return _form(arguments) == _form(self.inputs)

    def replay(self, *arguments: Any) -> None:
        assert self.graph is not None
        for held, given in zip(tree_leaves(self.inputs), tree_leaves(arguments), strict=True):
            if isinstance(held, Tensor):
                held.copy_(given)
        self.graph.replay()


def _form(arguments: Sequence[Any]) -> list[Any]:
    return [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(arguments)]


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    pool = torch.cuda.graph_pool_handle()
    # Other threads may pin memory meanwhile, which the default mode forbids.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    except BaseException:
        with suppress(RuntimeError):  # it would hide the cause
            _end_capture(graph, pool)
        raise
    _end_capture(graph, pool)


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # PyTorch may leave its generator and allocator in capture mode, where eager steps can't draw or free memory.
        index = torch.cuda.current_device()
        generator = torch.cuda.default_generators[index]
        generator.graphsafe_set_state(generator.clone_state())
        with suppress(RuntimeError):  # raised if it has left the pool itself
            torch._C._cuda_endAllocateToPool(index, pool)
            torch._C._cuda_releasePool(index, pool)
        raise


class Captured:
    """For timing: replays `step` for batches of `size` after a few eager ones, and runs any other batch eagerly."""

    def __init__(self, step: Callable[..., object], size: int) -> None:
        self.graph, self.size = CudaGraph(step), size
        self.calls = 0

    def __call__(self, *arguments: Tensor) -> None:
        is_full = len(arguments[0]) == self.size
        if is_full and self.calls == EAGER_STEPS:
            self.graph.capture(*arguments)
        if is_full and self.calls >= EAGER_STEPS:
            self.graph.replay(*arguments)
        else:
            self.graph.run_eagerly(*arguments)
        self.calls += is_full


def warm_replay(work: Callable[[], object], x: Tensor) -> Callable[[], None]:
    """`work`, which is about the batch `x`, already captured."""
    captured = Captured(lambda _: work(), len(x))
    for _ in range(EAGER_STEPS + 1):
        captured(x)
    return lambda: captured(x)
