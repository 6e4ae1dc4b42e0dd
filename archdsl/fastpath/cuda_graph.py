"""Replaying a whole step as one CUDA graph, which spares the GPU from waiting for Python to launch each kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

EAGER_STEPS = 3


class Captured:
    """Replays `step` as one CUDA graph for batches of `size`, and runs any other batch eagerly.

    The first few steps run eagerly too, on the graph's stream. They are real steps, and they let libraries
    choose their kernels and the optimiser make its state.
    """

    def __init__(self, step: Callable[..., object], size: int) -> None:
        self.step, self.size = step, size
        self.stream = torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor] = []
        self.warmed = 0

    def __call__(self, *arguments: Tensor | int) -> None:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if len(tensors[0]) != self.size or self.warmed < EAGER_STEPS:
            self.warmed += len(tensors[0]) == self.size
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.step(*arguments)
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.graph is None:
            self.inputs = [tensor.clone() for tensor in tensors]
            self.graph = torch.cuda.CUDAGraph()
            # Threads that decode images may allocate meanwhile, which the default mode forbids.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.step(*self.inputs, *arguments[len(tensors) :])
        for held, tensor in zip(self.inputs, tensors, strict=True):
            held.copy_(tensor)
        self.graph.replay()


def warm_replay(work: Callable[[], object], x: Tensor) -> Callable[[], None]:
    """`work`, which is about the batch `x`, already captured."""
    captured = Captured(lambda _: work(), len(x))
    for _ in range(EAGER_STEPS + 1):
        captured(x)
    return lambda: captured(x)
