"""Gives a plain module its fast path, and decides at each call whether that path applies."""

import copy
import hashlib
import warnings
from collections.abc import Iterable
from functools import cache, cached_property, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..analysis import Report
from ..ir import Network, Shape
from ..kernels.cpu.launch import is_available
from ..runtime import run_source
from ..support.garbage import uncollected
from . import tuning
from .cuda_graph import warm_replay
from .functions import channels_last
from .recording import MOST_BYTES, Recording
from .source import FastSource

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
FAST, PLAIN = "fast", "plain"
# The two paths are compared on no more than about this many MACs.
TRIAL_MACS = {"cpu": 12e9, "cuda": 2e11}


@uncollected()
def optimized(model: nn.Module, network: Network, replayed: bool = False) -> nn.Module:
    """Turn `model`, which was built from `network`, into the same module with a faster `forward`.

    `replayed` says that its steps will be captured in a CUDA graph, where launching kernels costs nothing.
    """
    source = FastSource(network)
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.to(memory_format=torch.channels_last)
    model.__class__ = getattr(run_source(source.text), network.name)
    model._fast_path = FastPath(model, network, source, replayed)  # type: ignore[assignment]
    return model


def fast_path_of(model: nn.Module) -> "FastPath | None":
    return getattr(model, "_fast_path", None)


class _Unchanged:
    """Watches modules for hooks, and for changes of class, children or settings."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.any_training = True  # as of the last look
        self.expected = [
            (module, type(module), {**vars(module), "_modules": dict(module._modules), **{hook: {} for hook in HOOKS}})
            for module in modules
        ]

    def holds(self) -> bool:
        any_training = False
        for module, kind, expected in self.expected:
            state = module.__dict__
            if state["training"]:
                any_training = True
            expected["training"] = state["training"]
            if state != expected or type(module) is not kind:
                return False
        self.any_training = any_training
        return True


class FastPath:
    def __init__(self, model: nn.Module, network: Network, source: FastSource, replayed: bool) -> None:
        self.source, self.rewrites, self.replayed = source.text, source.rewrites, replayed
        report = Report(network)
        self.inputs, self.macs = [network.shapes[tensor] for tensor in network.inputs.values()], report.macs
        # A user's own op may do anything in Python, which a replay would skip.
        is_builtin = all(type(op).__module__.startswith("archdsl.") for op in report.ops.values())
        self.bytes_per_value = (
            report.row(network.body).output_bytes / self.inputs[0].values if is_builtin else torch.inf
        )
        self.modules = [model.get_submodule(".".join(path)) for path in source.paths]
        self.children = dict(model._modules)
        called = {id(module) for path in source.called for module in model.get_submodule(".".join(path)).modules()}
        # The flat forward skips most modules' own, so it is right only while they stay as they were built.
        self.skipped = _Unchanged(module for module in list(model.modules())[1:] if id(module) not in called)
        self.called = _Unchanged(module for module in model.modules() if id(module) in called)
        self.enabled = True
        self.verdicts: dict[Any, bool] = {}
        self.recordings: dict[Any, Recording | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {
            **{name: value for name, value in vars(self).items() if name != "code"},
            "verdicts": {},
            "recordings": {},
        }

    @cached_property
    def code(self) -> ModuleType:
        return run_source(self.source)

    def flat(self, model: nn.Module, *inputs: Tensor) -> Any:
        forward = self.code.in_training if model.training else self.code.in_eval
        return forward(model, self.modules, *(channels_last(x) if x.dim() == 4 else x for x in inputs))

    def run(self, model: nn.Module, *inputs: Tensor) -> Any:
        x = inputs[0]
        is_small = x.is_cpu and x.numel() * self.bytes_per_value <= MOST_BYTES
        if model.training or torch.is_grad_enabled() or not (is_small and self.called.holds()):
            return self.flat(model, *inputs)
        if self.skipped.any_training or self.called.any_training:
            return self.flat(model, *inputs)
        key = *(each.shape for each in inputs), tuning.precision(x.device), torch.get_num_threads()
        if key not in self.recordings:
            # The first pass makes the choices that a recording must not contain. Only the latest size is kept.
            self.recordings = {key: None}
            return self.flat(model, *inputs)
        recording = self.recordings.get(key)
        if not (recording and recording.is_current()):
            recording = self.recordings[key] = Recording(model, partial(self.flat, model), inputs)
        outputs = recording.replay(inputs)
        return self.flat(model, *inputs) if outputs is None else outputs

    def can_run(self, model: nn.Module, *inputs: Any) -> bool:
        return all(map(_takes, inputs, self.inputs)) and _is_eager() and self._is_as_built(model)

    def applies(self, model: nn.Module, *inputs: Any) -> bool:
        if type(x := inputs[0]) is not Tensor or not (x.is_cpu or x.is_cuda):
            return False
        mode = torch.is_grad_enabled(), model.training, tuning.precision(x.device), self.replayed
        key = x.shape, x.device, mode, torch.get_num_threads(), *(getattr(other, "shape", None) for other in inputs[1:])
        # Where the plain path has won, the checks below would only slow it down.
        if not (self.enabled and self.verdicts.get(key, True)):
            return False
        if not self.can_run(model, *inputs):
            return False
        if key not in self.verdicts:
            if x.is_cuda and torch.cuda.is_current_stream_capturing():
                return False
            self.verdicts[key] = self._is_faster(model, inputs, mode)
        return self.verdicts[key]

    def is_in_use(self) -> bool:
        return self.enabled and any(self.verdicts.values())

    def _is_as_built(self, model: nn.Module) -> bool:
        return model._modules == self.children and self.skipped.holds()

    def _is_faster(self, model: nn.Module, inputs: tuple[Tensor, ...], mode: object) -> bool:
        """Time both paths. The plain one runs first, so an input that doesn't fit gets PyTorch's own error."""
        x = inputs[0]
        macs = max(1, self.macs * x[0].numel() / self.inputs[0].values)
        most = max(2, tuning.power_of_two(int(TRIAL_MACS[x.device.type] / macs) + 1) // 2)
        shapes = [(min(tuning.power_of_two(len(x)), most), *each.shape[1:]) for each in inputs]

        def trials() -> tuning.Trials:
            twin: Any = copy.deepcopy(model)  # so that the trials move no running statistics
            samples = [torch.randn(shape, device=x.device) for shape in shapes]
            samples = [channels_last(sample) if sample.dim() == 4 else sample for sample in samples]

            def fast(*samples: Tensor) -> Any:
                return twin._fast_path.can_run(twin, *samples) and twin._fast_path.run(twin, *samples)

            paths: dict[str, Any] = {PLAIN: partial(twin.__class__.__base__.forward, twin), FAST: fast}
            if not torch.is_grad_enabled():
                for path in paths.values():
                    path(*samples)  # one more pass, as the second may be recorded
            weights = list(twin.parameters())
            steps = {name: tuning.with_backward(partial(path, *samples), weights) for name, path in paths.items()}
            return {name: warm_replay(step, samples[0]) for name, step in steps.items()} if self.replayed else steps

        name = hashlib.sha256(self.source.encode()).hexdigest()[:12]
        return tuning.choose(f"network {name} on {shapes}, {mode}", x.device, trials) == FAST


def _takes(x: Any, shape: Shape) -> bool:
    if type(x) is not Tensor or x.dtype is not torch.float32 or x.dim() != shape.rank + 1 or not x.numel():
        return False
    return is_available() if x.is_cpu else x.is_cuda and _triton_works(x.device)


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
        from ..kernels import triton as gpu

        gpu.measure(torch.ones(2, 1, 1, 1, device=device))
    except Exception as problem:
        warnings.warn(f"archdsl can't run Triton kernels here, so it uses PyTorch's own: {problem}", stacklevel=2)
        return False
    return True
