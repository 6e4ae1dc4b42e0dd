"""A frozen copy of a model, for inference alone. Its norms are folded and its weights packed once."""

import copy
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from ..diagnostics import error
from .any_module import CPU, can_capture, captured, listening, run_graph
from .module import fast_path_of, is_hooked
from .plan import Plan
from .runner import Runner, is_eager, signature, with_latest


class _Values(dict[fx.Node, Any]):
    """A call's own values, in front of those that all calls share. Copying hundreds of weights would show."""

    def __init__(self, shared: dict[fx.Node, Any]) -> None:
        self.shared = shared

    def __missing__(self, node: fx.Node) -> Any:
        return self.shared[node]


class _Shortcut(NamedTuple):
    """Nothing in a snapshot changes, so a call that proved to be one plan needs no guards the next time."""

    plan: Plan
    shared: dict[fx.Node, Any]  # the plan's inputs other than the caller's tensors
    places: dict[fx.Node, int]  # of each of those among the caller's arguments
    returned: Callable[[Any], Any]

    def __call__(self, given: list[Any]) -> Any:
        values = _Values(self.shared)
        for node, index in self.places.items():
            values[node] = given[index]
        return self.returned(self.plan.run(values))


class _Graph(NamedTuple):
    runner: Runner
    inputs: Sequence[Any]
    outputs: Any


def _index(x: Any, among: Sequence[Any]) -> int | None:
    return next((index for index, each in enumerate(among) if each is x), None)


class Snapshot(nn.Module):
    """Takes and returns what the model does. Any number of threads may call it at once."""

    _model: nn.Module
    precision: str

    def __init__(self, model: nn.Module, precision: str) -> None:
        super().__init__()
        own = copy.deepcopy(model).eval().requires_grad_(False)
        for weight in own.parameters():
            weight.grad = None
        # Not a submodule: weights that could be reached could be changed, and what was packed would not follow.
        vars(self).update(_model=own, precision=precision, training=False)
        self._constants = frozenset(map(id, (*own.parameters(), *own.buffers())))
        self.runners: dict[Runner, None] = {}
        self._shortcuts: dict[Any, _Shortcut] = {}
        self._unconfirmed: dict[Any, _Shortcut] = {}
        self._call: Callable[..., Any] | None = None
        self._is_one_graph = True
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self._model, self.precision)

    def train(self, mode: bool = True) -> "Snapshot":
        if mode:
            raise error(
                "argument",
                "a snapshot is frozen, and can't be trained",
                hint="use archdsl.optimize(model) without inference",
            )
        return self

    def forward(self, *arguments: Any, **named: Any) -> Any:
        is_flat = not named and all(type(x) is Tensor for x in arguments)
        given, structure = (list(arguments), None) if is_flat else tree_flatten((arguments, named))
        device = next((x.device for x in given if isinstance(x, Tensor)), CPU)
        key = _key(given, structure) if device == CPU and is_eager() else None
        is_mixed = self.precision == "bf16"
        is_set = not (is_mixed or torch.is_autocast_enabled(device.type))
        with torch.no_grad(), nullcontext() if is_set else torch.autocast(device.type, torch.bfloat16, is_mixed):
            if shortcut := self._shortcuts.get(key):
                outputs = shortcut(given)
            elif key is None and device != CPU:
                outputs = self._model(*arguments, **named)
            else:
                outputs = self._guarded(key, given, arguments, named)
        return tree_map_only(Tensor, _widened, outputs) if is_mixed else outputs

    def _guarded(self, key: Any, given: list[Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        graphs: list[_Graph] = []

        def run(runner: Runner, inputs: Sequence[Any]) -> Any:
            runner.constants = self._constants
            self.runners[runner] = None
            graphs.append(_Graph(runner, inputs, run_graph(runner, inputs)))
            return graphs[-1].outputs

        path = None if is_hooked(self._model) else fast_path_of(self._model)  # its graph would skip the hook
        if path and not named and (prepared := path.prepared(self._model, arguments)):
            graph, runner, inputs = prepared
            outputs = graph.returned(run(runner, inputs))
            self._remember(key, self._shortcut(graphs[0], given, graph.returned), is_sure=True)
            return outputs
        if not can_capture(self._model):
            return self._model(*arguments, **named)
        with listening(run):
            outputs = self._captured(arguments, named)
        if self._is_one_graph and len(graphs) == 1 and (returned := _arrangement(graphs[0].outputs, outputs)):
            self._remember(key, self._shortcut(graphs[0], given, returned), is_sure=False)
        return outputs

    def _captured(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if self._is_one_graph:
            with self._lock:
                self._call = self._call or captured(fullgraph=True)
                try:
                    return self._call(self._model, *arguments, **named)
                except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit):
                    self._call, self._is_one_graph = captured(), False
        assert self._call
        return self._call(self._model, *arguments, **named)

    def _shortcut(self, graph: _Graph, given: list[Any], returned: Callable[[Any], Any]) -> _Shortcut | None:
        plan = graph.runner.plans.get(graph.runner.key(graph.inputs, CPU))
        indices = [_index(x, given) if isinstance(x, Tensor) else None for x in graph.inputs]
        if not plan or len({id(x) for x in given if isinstance(x, Tensor)}) < sum(isinstance(x, Tensor) for x in given):
            return None
        found = list(zip(plan.placeholders, graph.inputs, indices, strict=True))
        shared = {node: x for node, x, index in found if index is None}
        return _Shortcut(plan, shared, {node: index for node, _, index in found if index is not None}, returned)

    def _remember(self, key: Any, shortcut: _Shortcut | None, is_sure: bool) -> None:
        """A model's own code may keep state. It keeps none if two calls give its graph the same operands."""
        if key is None or shortcut is None:
            return
        with self._lock:
            before = self._unconfirmed.pop(key, None)
            is_same = before and before.plan is shortcut.plan and before.places == shortcut.places
            pairs = zip(before.shared.values(), shortcut.shared.values(), strict=True) if before and is_same else ()
            if is_sure or (is_same and all(a is b or (type(a) is int and a == b) for a, b in pairs)):
                self._shortcuts = with_latest(self._shortcuts, key, shortcut)
            else:
                self._unconfirmed = with_latest(self._unconfirmed, key, shortcut)


def _widened(y: Tensor) -> Tensor:
    return y.float() if y.dtype is torch.bfloat16 else y


def _key(given: list[Any], structure: TreeSpec | None) -> Any:
    """None unless the arguments are only tensors and plain values."""
    if not all(type(x) in (Tensor, int, float, bool, str, type(None)) for x in given):
        return None
    return (
        structure and str(structure),
        torch.get_num_threads(),
        *(signature(x) if type(x) is Tensor else (type(x), x) for x in given),
    )


def _arrangement(outputs: Sequence[Any], returned: Any) -> Callable[[Any], Any] | None:
    """How to make what the model returned of a graph's outputs, if it is no more and no less than those."""
    leaves, structure = tree_flatten(returned)
    indices = [_index(leaf, outputs) for leaf in leaves]
    if set(indices) - {None} != set(range(len(outputs))) or any(
        i is None and leaf is not None for i, leaf in zip(indices, leaves, strict=True)
    ):
        return None
    if structure.is_leaf():
        return lambda outputs: outputs[0]
    return lambda outputs: tree_unflatten([None if index is None else outputs[index] for index in indices], structure)
