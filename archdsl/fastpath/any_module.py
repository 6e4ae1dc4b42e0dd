"""The fast path for any `nn.Module`: TorchDynamo captures its code, and each graph goes to a runner."""

import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..kernels.cpu import target
from .module import is_hooked
from .runner import Runner, is_eager

CPU = torch.device("cpu")
# A model whose code breaks the graph in a loop needs a graph for each turn.
DYNAMO_SETTINGS = {"recompile_limit": 64, "suppress_errors": True, "specialize_float": True}

Listener = Callable[[Runner, Sequence[Any]], Any]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_numbers = itertools.count()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Have `listener` run each graph that the backend is given on this thread."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def run_graph(runner: Runner, inputs: Sequence[Any]) -> Any:
    has_run, outputs = runner.run(inputs, CPU) if is_eager() else (False, None)
    return outputs if has_run else runner.plain(*inputs)


def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """`torch.compile(model, backend="archdsl")`."""
    from .from_dynamo import flat_graph

    is_ours = target.runnable() and all(x.is_cpu for x in example_inputs if isinstance(x, Tensor))
    if not is_ours or (graph := flat_graph(module)) is None:
        return module.forward
    runner = Runner(graph, module.forward)
    return lambda *inputs: (_listener.get() or run_graph)(runner, inputs)


def _forward(model: nn.Module, *arguments: Any, **named: Any) -> Any:
    return model.forward(*arguments, **named)


def captured(fullgraph: bool = False) -> Callable[..., Any]:
    """Calls a model's `forward` under Dynamo. That keeps its graphs on the code, so each model gets its own."""
    code = _forward.__code__.replace(co_name=f"forward_{next(_numbers)}")
    compiled = torch.compile(types.FunctionType(code, globals()), backend=backend, fullgraph=fullgraph)
    settings = {**DYNAMO_SETTINGS, "suppress_errors": not fullgraph}

    def call(*arguments: Any, **named: Any) -> Any:
        with torch._dynamo.config.patch(settings):
            return compiled(*arguments, **named)

    return call


def can_capture(model: nn.Module) -> bool:
    """Dynamo would miss a hook that came after it had looked, so a module with any runs as it is."""
    first = next(model.parameters(), None)
    if (first is not None and not first.is_cpu) or not is_eager():
        return False
    return not any(map(is_hooked, model.modules()))


class CapturedCall:
    """Stands in a module's `_compiled_call_impl`, where `nn.Module.compile` puts its own. The class stays as it is."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.runners: dict[Runner, None] = {}
        self._call: Callable[..., Any] | None = None
        # PyTorch leaves the first out of a copy. The second is copied, and then puts the first back.
        vars(model).update(_compiled_call_impl=self, _captured_call=self, _replicate_for_data_parallel=self.replicate)

    def __reduce__(self) -> tuple[Any, ...]:
        return CapturedCall, (self.model,)

    def replicate(self) -> nn.Module:
        replica = type(self.model)._replicate_for_data_parallel(self.model)
        for name in ("_compiled_call_impl", "_captured_call", "_replicate_for_data_parallel"):
            vars(replica).pop(name, None)
        return replica

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling() or _listener.get() or not can_capture(self.model):
            return self.model._call_impl(*arguments, **named)
        self._call = self._call or captured()
        with listening(self._run):
            return self._call(self.model, *arguments, **named)

    def _run(self, runner: Runner, inputs: Sequence[Any]) -> Any:
        self.runners[runner] = None
        return run_graph(runner, inputs)


def captured_call_of(model: nn.Module) -> CapturedCall | None:
    return vars(model).get("_captured_call")
