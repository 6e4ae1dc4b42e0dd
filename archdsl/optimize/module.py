"""Gives a plain module its fast path, and decides at each call whether that path applies."""

import copy
import hashlib
import warnings
from collections import Counter
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..analysis import analyze
from ..ir import Network
from ..runtime import run_source
from . import tuning
from .cpu.launch import is_available
from .graph import Graph
from .replay import warm_replay
from .rewrites import rewrite
from .source import FastSource

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
FAST, PLAIN = "fast", "plain"
# The two paths are compared on no more than about this many MACs.
TRIAL_MACS = {"cpu": 12e9, "cuda": 2e11}


def optimized(model: nn.Module, network: Network, replayed: bool = False) -> nn.Module:
    """Turn `model`, which was built from `network`, into the same module with a faster `forward`.

    `replayed` says that its steps will be captured in a CUDA graph, where launching kernels costs nothing.
    """
    graph = Graph(network)
    rewrites = rewrite(graph)
    if not rewrites:
        return model
    source = FastSource(network, graph)
    for parameter in model.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    model.__class__ = getattr(run_source(source.text), network.name)
    model._fast_path = FastPath(model, network, source, rewrites, replayed)  # type: ignore[assignment]
    return model


def fast_path_of(model: nn.Module) -> "FastPath | None":
    return getattr(model, "_fast_path", None)


class FastPath:
    def __init__(
        self, model: nn.Module, network: Network, source: FastSource, rewrites: Counter[str], replayed: bool
    ) -> None:
        self.source, self.rewrites, self.replayed = source.text, rewrites, replayed
        self.input, self.macs = network.input_shape.dims, analyze(network).macs
        self.modules = [model.get_submodule(".".join(path)) for path in source.paths]
        self.children = dict(model._modules)
        called = {id(module) for path in source.called for module in model.get_submodule(".".join(path)).modules()}
        # The flat forward skips these modules' own, so it is right only while they stay as they were built.
        self.skipped = [
            (module, type(module), {**vars(module), "_modules": dict(module._modules), **{hook: {} for hook in HOOKS}})
            for module in list(model.modules())[1:]
            if id(module) not in called
        ]
        self.enabled = True
        self.verdicts: dict[Any, bool] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**{name: value for name, value in vars(self).items() if name != "forward"}, "verdicts": {}}

    def run(self, x: Tensor) -> Tensor:
        if "forward" not in vars(self):
            self.forward = run_source(self.source).fast_forward
        y = self.forward(self.modules, x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x)
        return y.contiguous()

    def applies(self, model: nn.Module, x: Any) -> bool:
        if not (self.enabled and self._takes(x) and _is_eager() and self._is_as_built(model)):
            return False
        trains = torch.is_grad_enabled(), model.training
        key = x.shape, x.device, trains, tuning.precision(x.device), torch.get_num_threads()
        if key not in self.verdicts:
            if x.is_cuda and (torch.cuda.is_current_stream_capturing() or not _triton_works(x.device)):
                return False
            self.verdicts[key] = self._is_faster(model, x, f"{trains}, {key[3]}" + ", replayed" * self.replayed)
        return self.verdicts[key]

    def is_in_use(self) -> bool:
        return self.enabled and any(self.verdicts.values())

    def _takes(self, x: Any) -> bool:
        if type(x) is not Tensor or x.dtype is not torch.float32 or x.dim() != len(self.input) + 1 or not x.numel():
            return False
        return is_available() if x.is_cpu else x.is_cuda

    def _is_as_built(self, model: nn.Module) -> bool:
        for module, kind, expected in self.skipped:
            state = module.__dict__
            expected["training"] = state["training"]
            if state != expected or type(module) is not kind:
                return False
        return model._modules == self.children

    def _is_faster(self, model: nn.Module, x: Tensor, mode: str) -> bool:
        """Time both paths. The plain one runs first, so an input that doesn't fit gets PyTorch's own error."""
        macs = max(1, self.macs * x[0].numel() / torch.Size(self.input).numel())
        most = max(2, tuning.power_of_two(int(TRIAL_MACS[x.device.type] / macs) + 1) // 2)
        images = min(tuning.power_of_two(len(x)), most)

        def trials() -> tuning.Trials:
            twin = copy.deepcopy(model)  # so that the trials move no running statistics
            sample = torch.randn(images, *x.shape[1:], device=x.device)
            paths = {
                PLAIN: partial(super(type(twin), twin).forward, sample),
                FAST: partial(twin._fast_path.run, sample),
            }  # type: ignore[union-attr]
            steps = {name: tuning.with_backward(path, list(twin.parameters())) for name, path in paths.items()}
            return {name: warm_replay(step, sample) for name, step in steps.items()} if self.replayed else steps

        name = hashlib.sha256(self.source.encode()).hexdigest()[:12]
        return tuning.choose(f"network {name} on {(images, *x.shape[1:])}, {mode}", x.device, trials) == FAST


def _is_eager() -> bool:
    """Whether nothing is tracing, transforming or watching the ops, as it could not see into the kernels."""
    return not (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd.forward_ad._current_level >= 0
        or any(getattr(torch_module, f"_global{hook}") for hook in HOOKS)
    )


@cache
def _triton_works(device: torch.device) -> bool:
    """Triton is absent on Windows, and elsewhere needs a C compiler for its launcher."""
    try:
        from . import gpu

        gpu.measure(torch.ones(2, 1, 1, 1, device=device))
    except Exception as problem:
        warnings.warn(f"archdsl can't run Triton kernels here, so it uses PyTorch's own: {problem}", stacklevel=2)
        return False
    return True
