"""Walks a trace, and hands each of its ops to a converter."""

import operator
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves, tree_map

from ...diagnostics import ArchError, error
from .calls import CONVERTERS, Call
from .converters import chance, overwritten
from .flow import Flow, Frame
from .running import Shapes, place_of
from .tracing import BATCH, Trace
from .values import Stored, Traced, UnsupportedError, require
from .weights import Weights

# These read only the shape and type of the argument with this number.
METADATA = {
    **dict.fromkeys(("new_zeros", "new_ones", "new_empty", "new_full"), 0),
    **dict.fromkeys(("zeros_like", "ones_like", "empty_like", "full_like"), 0),
    **dict.fromkeys(("type_as", "to", "expand_as", "view_as", "reshape_as"), 1),
}


class Failed(NamedTuple):
    """Stands for a value that the language can't make. That matters only if an output needs it."""

    message: str


def _dims_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tuple(value.shape)
    return [_dims_of(item) for item in value] if isinstance(value, list | tuple) else None


def _name_of(node: fx.Node) -> str:
    """Of any rank, in place or not."""
    schema = getattr(node.target, "_schema", None)
    return re.sub(r"^\w+::|[123]d$|(?<!_)_$", "", schema.name) if schema else getattr(node.target, "__name__", "")


def _is_in_place(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return bool(schema and re.search(r"[^_]_$", schema.name))


def _arguments(node: fx.Node, values: dict[fx.Node, Any]) -> dict[str, Any]:
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = {**dict(zip((argument.name for argument in schema), node.args, strict=False)), **node.kwargs}
    return {each.name: fx.map_arg(given.get(each.name, each.default_value), values.get) for each in schema}


class _Walk:
    def __init__(self, trace: Trace, flow: Flow, weights: Weights) -> None:
        self.trace, self.flow, self.weights = trace, flow, weights
        self.values: dict[fx.Node, Any] = {}

    def run(self, module: fx.GraphModule, inputs: list[Any]) -> list[Any]:
        self.values.update(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self.values[node] = getattr(module, node.target)
            elif node.op == "call_function":
                self.flow.stack = self._stack_of(node)
                self.values[node] = self._attempt(node, self._convert, node)
                if _is_in_place(node):
                    self._overwrite(node.args[0], self.values[node])
        results: Any = fx.map_arg(module.graph.output_node().args[0], self.values.get)
        return list(results)

    def _stack_of(self, node: fx.Node) -> tuple[Frame, ...]:
        frames = []
        for call, (path, kind) in node.meta.get("nn_module_stack", {}).items():
            if path and not path.endswith(")"):  # a slice of a Sequential shows up as a module of its own
                path = re.sub(r"\.?slice\([^)]*\)(\._modules)?", "", path)
                frames.append(Frame(self.weights.names.get(path, path), call, str(kind).rpartition(".")[2].strip("'>")))
        return tuple(frames)

    def _attempt(self, node: fx.Node, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as problem:  # a converter may also meet a form of its op that it doesn't know
            reason = problem.diagnostics[0].message if isinstance(problem, ArchError) else str(problem)
            if not isinstance(problem, UnsupportedError | ArchError):
                reason = f"the language has no such form of it ({type(problem).__name__}: {reason})"
            frame = self.flow.stack[-1] if self.flow.stack else Frame("", "", "")
            op = getattr(node.target, "__name__", node.target)
            return Failed(f"can't express {op} in {place_of(frame.path, frame.kind)}: {reason}")

    def _call(self, node: fx.Node) -> Call:
        shared = {"flow": self.flow, "weights": self.weights, "rehearsal": self.trace.rehearsal}
        call = Call(op=_name_of(node), result=_dims_of(node.meta.get("val")), node=node, **shared)
        vars(call).update(_arguments(node, self.values))
        return call

    def _convert(self, node: fx.Node) -> Any:
        name = _name_of(node)
        args: Any = fx.map_arg(node.args, self.values.get)
        kwargs = fx.map_arg(node.kwargs, self.values.get)
        at = METADATA.get(name, len(args))
        if at < len(args) and isinstance(like := node.args[at], fx.Node) and (at == 0 or isinstance(args[0], Tensor)):
            fake = like.meta["val"]
            args = (
                *args[:at],
                torch.zeros((), dtype=fake.dtype, device=fake.device).expand(fake.shape),
                *args[at + 1 :],
            )
        kinds = (Failed, Traced, Stored, chance.Uniform, chance.Mask)
        operands = tree_leaves((args, kwargs), is_leaf=lambda value: isinstance(value, kinds))
        if node.target is operator.getitem and not isinstance(args[0], Failed):
            require(args[1] < len(args[0]), "it returns indices")
            return args[0][args[1]]
        if failed := next((value for value in operands if isinstance(value, Failed)), None):
            return failed
        if name.startswith("wrap_with_"):
            return self._region(name, args)
        if "_assert" in name:
            return None
        require(hasattr(node.target, "_schema"), "the language has no such op")
        is_random = torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]
        if not (is_random or name == "whole" or any(isinstance(value, kinds) for value in operands)):
            return node.target(*args, **kwargs)  # type: ignore[operator]
        call = self._call(node)
        if any(isinstance(value, chance.Uniform | chance.Mask) for value in operands):
            return chance.step(call)
        require(name in CONVERTERS, "the language has no such op")
        y = CONVERTERS[name](call)
        if isinstance(y, Traced):
            require((y.dims, self.flow.dims[y.tensor]) == (call.result, y.own), "the language's op gives another shape")
        return y

    def _region(self, name: str, args: Any) -> list[Any]:
        """A `with torch.no_grad()` or `with torch.autocast(...)`."""
        start = next(index for index, value in enumerate(args) if isinstance(value, fx.GraphModule))
        require(name == "wrap_with_set_grad_enabled" or not args[2], "it turns autocast on")
        stack, results = self.flow.stack, self.run(args[start], list(args[start + 1 :]))
        if name != "wrap_with_set_grad_enabled" or args[0]:
            return results
        self.flow.stack = stack
        return [y._replace(tensor=self.flow.add("detach", y.tensor)) if isinstance(y, Traced) else y for y in results]

    def _overwrite(self, node: Any, value: Any) -> None:
        """An in-place op has changed `node`'s tensor, and so any tensor that it is a part of."""
        self.values[node] = value
        if node.op != "call_function" or not (node.args and isinstance(node.args[0], fx.Node)):
            return
        if isinstance(value, Tensor) and isinstance(self.values[node.args[0]], Tensor):  # constants do share memory
            return
        if _is_in_place(node) or _name_of(node) == "alias":
            self._overwrite(node.args[0], value)
        elif _name_of(node) in ("slice", "select", "narrow"):
            failed = next((x for x in (value, self.values[node.args[0]]) if isinstance(x, Failed)), None)
            self._overwrite(node.args[0], failed or self._attempt(node, overwritten, self._call(node), value))


def _inputs(trace: Trace, flow: Flow, weights: Weights) -> list[Any]:
    """The value of each input of the graph: a tensor of the flow, a stored tensor, or a constant."""
    program, own, values = trace.program, iter(flow.inputs.values()), []
    tensors = {**program.constants, **program.state_dict}
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        value: Any
        if spec.kind == InputKind.USER_INPUT:
            tensor = next(own)
            value = Traced(tensor, (BATCH, *flow.dims[tensor]), 0)
        elif spec.target in weights.state:
            value = weights.stored(spec.target, node)
        else:
            value = tree_map(
                lambda x: x.detach().clone() if isinstance(x, Tensor) else x, tensors.get(str(spec.target))
            )
            if getattr(tensors.get(str(spec.target)), "requires_grad", False):
                value = Failed(f"can't express {spec.target}: it has gradients, and is not in the state_dict")
        values.append(value)
    return values


def convert(trace: Trace, shapes: Shapes) -> Flow:
    flow, weights = Flow({name: i for i, name in enumerate(shapes)}, list(shapes.values())), Weights(trace.model)
    with torch.no_grad():
        results = _Walk(trace, flow, weights).run(trace.program.graph_module, _inputs(trace, flow, weights))
    for spec, y in zip(trace.program.graph_signature.output_specs, results, strict=True):
        if isinstance(y, Failed):
            raise error("import", y.message)
        if spec.kind == OutputKind.USER_OUTPUT and not isinstance(y, int | float | str | None):
            if not (isinstance(y, Traced) and y.dropped == 0):
                raise error("import", "the model must return tensors with the batch as their first axis")
            flow.outputs.append(y.tensor)
    if not flow.outputs:
        raise error("import", "the model returns no tensor")
    flow.prune()
    flow.spares = weights.spares(flow)
    return flow
