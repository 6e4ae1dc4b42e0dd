"""The front end for specs: the IR gives the order of the layers, and each layer's own code gives its nodes.

That code runs on proxies, with a shadow of its module whose weights are proxies too. A layer that can't run so, and any
op of the user's, stays one opaque node.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import fx, nn

from ..emit.pytorch import helpers_for
from ..emit.pytorch.printing import layer_code
from ..ir import MAIN, Layer, Network, Path, layers_of
from ..ops import Op, op_of
from ..runtime import run_source
from . import composites
from .graph import SHAPE, followed_by

Slot = tuple[dict[str, Any], str]


class _Ranked(fx.Proxy):
    """A layer's input. Code may ask how many axes it has, and gets an answer."""

    is_nested = False

    def __init__(self, proxy: fx.Proxy, rank: int) -> None:
        super().__init__(proxy.node, proxy.tracer)
        self.ndim = rank

    def dim(self) -> int:
        return self.ndim

    @property
    def shape(self) -> tuple[fx.Proxy, ...]:
        return tuple(self.size(axis) for axis in range(self.ndim))


@cache
def _function(code: str, inputs: int, name: str) -> Callable[..., Any]:
    parameters = ", ".join(f"t{index}" for index in range(inputs))
    header = helpers_for(f"{code}\ntorch")
    return run_source(
        f"{header}\n\n\ndef layer(module, {parameters}):\n    return {code}\n\n\nlayer.__name__ = {name!r}\n"
    ).layer


@contextmanager
def _without_native_attention() -> Iterator[None]:
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


class NetworkGraph:
    """A module's flat graph, as it stands now. Its inputs are the network's, and then `operands()`."""

    def __init__(self, model: nn.Module, network: Network) -> None:
        self.graph, self.model, self.network = fx.Graph(), model, network
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._start = self.graph.call_function(int)  # keeps the placeholders together, ahead of the rest
        self.slots: list[Slot] = []
        self.absent: list[Slot] = []  # weights that are None, which the code has seen
        self._proxies: dict[tuple[int, str], fx.Proxy] = {}
        self.tensors = {
            tensor: self._placeholder((None,) * (network.shapes[tensor].rank + 1)) for tensor in network.inputs.values()
        }
        idle = [side for side in network.side_outputs if side.only_in_training and not model.training]
        skipped = {layer.output for side in idle for layer in layers_of(side)}
        with _without_native_attention():
            for layer in layers_of(network.body):
                if layer.output not in skipped:
                    self.tensors[layer.output] = y = self._traced(layer)
                    y.node.meta.setdefault(SHAPE, (None,) * (network.shapes[layer.output].rank + 1))
        wanted = {key: self.tensors[x] for key, x in network.outputs.items() if key not in {side.key for side in idle}}
        self.keys = list(wanted)
        self.graph.output(tuple(y.node for y in wanted.values()))
        for node, rank in {y.node: network.shapes[network.outputs[key]].rank + 1 for key, y in wanted.items()}.items():
            followed_by(
                node, composites.in_order, tuple(range(rank))
            )  # for all its readers, so that its gradient is whole
        self.graph.erase_node(self._start)
        del self.tensors, self._proxies, self.model

    def operands(self) -> list[Any] | None:
        """None if a weight has come or gone since."""
        found = [owner.get(name) for owner, name in self.slots]
        is_same = not any(x is None for x in found) and all(owner.get(name, 0) is None for owner, name in self.absent)
        return found if is_same else None

    def returned(self, outputs: Any) -> Any:
        results = dict(zip(self.keys, outputs, strict=True))
        return results if len(results) > 1 else results[MAIN]

    def _placeholder(self, shape: tuple[int | None, ...]) -> fx.Proxy:
        with self.graph.inserting_before(self._start):
            node = self.graph.placeholder("x")
        node.meta[SHAPE] = shape
        return fx.Proxy(node, self.tracer)

    def _operand(self, owner: dict[str, Any], name: str) -> fx.Proxy | None:
        if owner[name] is None:
            self.absent.append((owner, name))
            return None
        if (id(owner), name) not in self._proxies:
            self.slots.append((owner, name))
            self._proxies[id(owner), name] = self._placeholder(tuple(getattr(owner[name], "shape", ())))
        return self._proxies[id(owner), name]

    def _shadow(self, module: Any, is_deep: bool) -> nn.Module:
        shadow = object.__new__(type(module))
        shadow.__dict__.update(vars(module))
        for kind in ("_parameters", "_buffers"):
            shadow.__dict__[kind] = {name: self._operand(vars(module)[kind], name) for name in vars(module)[kind]}
        shadow.__dict__["_modules"] = {
            name: self._shadow(child, True) for name, child in module._modules.items() if is_deep
        }
        return shadow

    def _input(self, tensor: int) -> _Ranked:
        return _Ranked(self.tensors[tensor], self.network.shapes[tensor].rank + 1)

    def _traced(self, layer: Layer) -> fx.Proxy:
        op, inputs = op_of(layer, self.network), list(map(self._input, layer.inputs))
        code, path = code_of(op, layer)
        function = _function(code, len(inputs), layer.op)
        module = None if path is None else self.model.get_submodule(".".join(path))
        if type(op).__module__.startswith("archdsl."):
            shadow, last = None if module is None else self._shadow(module, op.is_module), self.graph._root.prev
            try:
                if isinstance(result := function(shadow, *inputs), fx.Proxy):
                    return result
            except Exception:  # whatever a proxy can't do, the real tensor will
                while self.graph._root.prev is not last:
                    self.graph.erase_node(self.graph._root.prev)
        owner = None if module is None else self._operand({"module": module}, "module")
        return self.tracer.create_proxy("call_function", function, (owner, *(x.contiguous() for x in inputs)), {})


def code_of(op: Op, layer: Layer) -> tuple[str, Path | None]:
    """A layer's expression in `module`, `t0`, `t1`..., and the path of that module if it needs one."""
    paths: list[Path] = []

    def module_at(path: Path) -> str:
        paths.append(path)
        return "module"

    code = layer_code(op, layer.path, [f"t{index}" for index in range(len(layer.inputs))], module_at)
    return code, paths[0] if paths else None
