"""Gives a spec's module its fast path, and decides at each call whether that path applies."""

import threading
import warnings
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..emit.pytorch import pytorch_source
from ..ir import Network, layers_of
from ..kernels.cpu import target
from ..ops import op_of
from ..runtime import run_source
from ..support.garbage import uncollected
from .from_network import NetworkGraph, code_of
from .runner import HOOKS, Runner, is_eager

TEMPLATE = """{plain}


class {name}({name}):
    def forward(self, {inputs}):
        if not torch.compiler.is_compiling():
            has_run, outputs = self._fast_path.run(self, {inputs})
            if has_run:
                return outputs
        return super().forward({inputs})
"""


@uncollected()
def optimized(model: nn.Module, network: Network, replayed: bool = False) -> nn.Module:
    """Turn `model`, which was built from `network`, into the same module with a faster `forward`.

    `replayed` says that its steps will be captured in a CUDA graph, where launching kernels costs nothing.
    """
    source = TEMPLATE.format(
        plain=f"import torch\n{pytorch_source(network)}", name=network.name, inputs=", ".join(network.inputs)
    )
    model.__class__ = getattr(run_source(source), network.name)
    model._fast_path = FastPath(model, network, replayed)  # type: ignore[assignment]
    return model


def fast_path_of(model: nn.Module) -> "FastPath | None":
    return vars(model).get("_fast_path")


def is_hooked(module: nn.Module) -> bool:
    state = vars(module)
    return "forward" in state or any(state[hook] for hook in HOOKS)


class _Unchanged:
    """Watches modules for hooks, and for changes of class, children or settings."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.expected = []
        for module in modules:
            state = {**vars(module), "_modules": dict(module._modules), **{hook: {} for hook in HOOKS}}
            self.expected.append((module, type(module), {**state, "training": True}, {**state, "training": False}))

    def modes(self) -> tuple[bool, ...] | None:
        """Whether each is training, or None if one has changed."""
        modes = []
        for module, kind, in_training, in_eval in self.expected:
            state = module.__dict__
            modes.append(state["training"])
            try:
                if state != (in_training if modes[-1] else in_eval) or type(module) is not kind:
                    return None
            except RuntimeError:  # a setting has been replaced by a tensor
                return None
        return tuple(modes)


class FastPath:
    def __init__(self, model: nn.Module, network: Network, replayed: bool) -> None:
        self.network, self.replayed, self.enabled = network, replayed, True
        self.ranks = [network.shapes[tensor].rank + 1 for tensor in network.inputs.values()]
        ops = [(layer, op_of(layer, network)) for layer in layers_of(network.body)]
        paths = (layer.name for layer, op in ops if op.is_module and code_of(op, layer)[1] is not None)
        traced = {id(module): module for path in paths for module in model.get_submodule(path).modules()}
        # The graph has the layers' own code in it, so it is made again when their settings change. It skips the other
        # modules, so it is right only while those stay as they were built.
        self.traced = _Unchanged(traced.values())
        self.skipped = _Unchanged(module for module in list(model.modules())[1:] if id(module) not in traced)
        self.children = dict(model._modules)
        self.graphs: dict[Any, tuple[NetworkGraph, Runner]] = {}
        self.has_applied = False
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "graphs": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def runners(self) -> list[Runner]:
        return [runner for _, runner in self.graphs.values()]

    def prepared(self, model: nn.Module, inputs: tuple[Any, ...]) -> tuple[NetworkGraph, Runner, list[Any]] | None:
        if not (self.enabled and all(map(_takes, inputs, self.ranks)) and is_eager()):
            return None
        if model._modules != self.children or self.skipped.modes() is None:
            return None
        if (modes := self.traced.modes()) is None:
            watched = [(module, kind, state["_modules"]) for module, kind, state, _ in self.traced.expected]
            if any(
                is_hooked(module) or type(module) is not kind or module._modules != own for module, kind, own in watched
            ):
                return None
            self.traced, self.graphs = _Unchanged(module for module, *_ in watched), {}
            modes = self.traced.modes()
        key = model.training, modes
        found = self.graphs.get(key)
        if not found or (operands := found[0].operands()) is None:
            with self._lock, uncollected():
                graph = NetworkGraph(model, self.network)
                found = self.graphs[key] = graph, Runner(graph.graph, replayed=self.replayed)
            operands = graph.operands() or []
        return *found, [*inputs, *operands]

    def run(self, model: nn.Module, *inputs: Any, always: bool = False) -> tuple[bool, Any]:
        """Whether the fast path has run, and its outputs. With `always`, it runs even where it is slower."""
        if prepared := self.prepared(model, inputs):
            graph, runner, operands = prepared
            has_run, outputs = runner.run(operands, inputs[0].device, always)
            if has_run:
                return True, graph.returned(outputs)
        return False, None

    def can_run(self, model: nn.Module, *inputs: Any) -> bool:
        return self.prepared(model, inputs) is not None

    def applies(self, model: nn.Module, *inputs: Any) -> bool:
        """Whether a call with these inputs takes the fast path. It changes nothing in the module."""
        if not (prepared := self.prepared(model, inputs)):
            return False
        _, runner, operands = prepared
        self.has_applied = runner.is_faster(operands, inputs[0].device, runner.key(operands, inputs[0].device))
        return self.has_applied

    def is_nearly_whole(self) -> bool:
        """Whether its plans so far leave next to nothing to PyTorch."""
        plans = [plan for runner in self.runners for plan in runner.plans.values()]
        return self.enabled and bool(plans) and all(plan and plan.is_surely_faster for plan in plans)

    def is_in_use(self) -> bool:
        return self.enabled and (self.has_applied or any(any(runner.plans.values()) for runner in self.runners))


def _takes(x: Any, rank: int) -> bool:
    if type(x) is not Tensor or x.dtype not in (torch.float32, torch.bfloat16) or x.layout is not torch.strided:
        return False
    if x.is_nested or x.dim() != rank or not x.numel():
        return False
    return bool(target.runnable()) if x.is_cpu else x.is_cuda and _triton_works(x.device)


@cache
def _triton_works(device: torch.device) -> bool:
    """Triton is absent on Windows, and elsewhere needs a C compiler for its launcher."""
    try:
        from ..kernels import triton

        triton.measure(torch.ones(2, 1, 1, 1, device=device))
    except Exception as problem:
        warnings.warn(f"archdsl can't run Triton kernels here, so it uses PyTorch's own: {problem}", stacklevel=2)
        return False
    return True
