"""Replaying a small inference on the CPU, much as a CUDA graph does on a GPU.

On one image, Python takes longer to prepare each kernel than the kernel takes to run. A recording holds every launch
with its buffers. The kernels still read the module's own weights, so nothing goes stale when those change in place.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from ..kernels.cpu.launch import listening

# A recording holds every tensor of a pass at once. Beyond this the launches are a small part of the time anyway.
MOST_BYTES = 48 * 2**20
aten = torch.ops.aten
ALLOCATIONS = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], object]] = []
        self.held: list[object] = []

    def launched(self, launch: Callable[[], object], arguments: object) -> None:
        self.steps.append(launch)
        self.held.append(arguments)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step = partial(func, *args, **(kwargs or {}))
        result = step()
        self.held.append(result)
        if func._schema.is_mutable:
            self.steps.append(step)
        elif not (func.is_view or func.overloadpacket in ALLOCATIONS):
            self.steps.append(partial(_repeat_into, tree_leaves(result), step))
        return result


def _repeat_into(targets: list[Tensor], step: Callable[[], Any]) -> None:
    result = step()
    for target, value in zip(targets, (result,) if isinstance(result, Tensor) else result, strict=True):
        if target is not None:
            target.copy_(value)


class Recording:
    def __init__(self, model: nn.Module, forward: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        modules = list(model.modules())
        self.owners = [own for module in modules for own in (module._parameters, module._buffers) if own]
        self.addresses = self._addresses()
        # Holding the weights keeps their addresses from being given to other tensors.
        self.weights = [tensor.detach() for own in self.owners for tensor in own.values() if tensor is not None]
        self.recorder, self.lock = _Recorder(), threading.Lock()
        casts = torch.autocast(
            "cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"), cache_enabled=False
        )
        with torch.inference_mode(False), torch.no_grad(), casts:
            self.inputs = [x.clone() for x in inputs]
            torch.clear_autocast_cache()
            with self.recorder, listening(self.recorder.launched):
                self.outputs = forward(*self.inputs)

    def _addresses(self) -> list[int]:
        return [0 if tensor is None else tensor.data_ptr() for own in self.owners for tensor in own.values()]

    def is_current(self) -> bool:
        return self._addresses() == self.addresses

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        """The outputs, or None while another thread is using the buffers."""
        if not self.lock.acquire(blocking=False):
            return None
        try:
            with torch.autocast("cpu", enabled=False):  # the casts are among the steps
                for held, x in zip(self.inputs, inputs, strict=True):
                    held.copy_(x)
                for step in self.recorder.steps:
                    step()
            return tree_map(Tensor.clone, self.outputs)
        finally:
            self.lock.release()
