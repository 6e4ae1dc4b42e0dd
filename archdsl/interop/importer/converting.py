"""Walks a trace, and hands each of its ops to a converter."""

import operator
import re
from typing import Any, cast

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from ...diagnostics import ArchError, error
from ...ir import Shape
from .converters import CONVERTERS, Call, UnsupportedError, require
from .flow import Flow, Frame, Stored
from .tracing import Trace

ANY_BATCH_AXIS = ("permute", "select", "slice", "unbind", "contiguous")


def _stack_of(node: fx.Node) -> tuple[Frame, ...]:
    entries = node.meta.get("nn_module_stack", {}).items()
    # A slice of a Sequential shows up as a module of its own.
    return tuple(
        Frame(re.sub(r"\.?slice\([^)]*\)(\._modules)?", "", path), call, str(kind).rpartition(".")[2].strip("'>"))
        for call, (path, kind) in entries
        if path and not path.endswith(")")
    )


def _shape_of(value: Any) -> Any:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else [_shape_of(item) for item in value or ()]


def _placeholders(trace: Trace, flow: Flow) -> dict[str, Any]:
    """The value of each input of the graph: a tensor's number, a stored tensor, or a constant."""
    values: dict[str, Any] = {}
    tensors, own = {**trace.program.constants, **trace.program.state_dict}, iter(flow.inputs.values())
    for spec in trace.program.graph_signature.input_specs:
        tensor: Any = tensors.get(str(spec.target))
        if spec.kind == InputKind.USER_INPUT:
            values[spec.arg.name] = next(own)
        elif spec.target in trace.program.state_dict and spec.persistent is not False:
            shape = tuple(tensor.shape)
            values[spec.arg.name] = Stored(str(spec.target), shape, shape, spec.kind == InputKind.PARAMETER, tensor)
        else:
            values[spec.arg.name] = (
                float(tensor)
                if tensor.numel() == 1
                else UnsupportedError("it uses a constant tensor that is not in the state_dict")
            )
    return values


def _convert_node(node: fx.Node, values: dict[str, Any], flow: Flow, trace: Trace) -> Any:
    def value_of(source: fx.Node) -> Any:
        if callable(values[source.name]):
            values[source.name] = values[source.name]()
        if isinstance(values[source.name], UnsupportedError):
            raise values[source.name]
        return values[source.name]

    if node.target is operator.getitem:
        source, index = cast(tuple[fx.Node, int], node.args)
        parts = value_of(source)
        require(index < len(parts), "it returns indices")
        return parts[index]
    schema = getattr(node.target, "_schema", None)
    name = re.sub(r"^\w+::|[123]d$|_$", "", schema.name) if schema else ""  # of any rank, in place or not
    require(schema and name in CONVERTERS, "the language has no such op")
    assert schema
    given = {**dict(zip((argument.name for argument in schema.arguments), node.args, strict=False)), **node.kwargs}
    arguments = {}
    for argument in schema.arguments:
        value: Any = given.get(argument.name, argument.default_value)
        # A whole number means a tensor here, so a number in a tensor's place becomes a float.
        is_number = isinstance(value, int) and str(argument.type).removeprefix("Optional[").startswith(
            ("Tensor", "number")
        )
        arguments[argument.name] = float(value) if is_number else fx.map_arg(value, value_of)
    if name == "whole":
        arguments["self"] = arguments.pop("x")
    call = Call(
        op=name,
        flow=flow,
        result=_shape_of(node.meta["val"]),
        modules=trace.modules,
        target=node.target,
        others=node.args[1:],
    )
    vars(call).update(arguments)
    if CONVERTERS[name] not in map(CONVERTERS.get, ANY_BATCH_AXIS):
        tensors = (value for value in map(value_of, node.all_input_nodes) if isinstance(value, int))
        require(not any(map(flow.batch_dims.get, tensors)), "the batch axis is not its input's first")
    y = CONVERTERS[name](call)
    if isinstance(y, int) and not name.startswith(("expand", "broadcast")):
        require(flow.traced_shape(y) == call.result, "it would need a tensor to be repeated along an axis")
    return y


def convert(trace: Trace, shapes: dict[str, tuple[int, ...]]) -> Flow:
    flow = Flow({name: i for i, name in enumerate(shapes)}, [Shape.of_maps(*shape) for shape in shapes.values()])
    flow.outputs_in_eval, values = trace.outputs_in_eval, _placeholders(trace, flow)
    specs = trace.program.graph_signature.output_specs
    results = [spec.arg.name for spec in specs if spec.kind == OutputKind.USER_OUTPUT and spec.arg.name]
    nodes = [node for node in trace.program.graph.nodes if node.op not in ("placeholder", "output")]
    needed = set(results)
    for node in reversed(nodes):
        needed.update(source.name for source in node.all_input_nodes if node.name in needed)
    for node in (node for node in nodes if node.name in needed):
        flow.stack = _stack_of(node)
        try:
            values[node.name] = _convert_node(node, values, flow, trace)
        except (UnsupportedError, ArchError) as problem:
            reason = problem.diagnostics[0].message if isinstance(problem, ArchError) else problem
            where = f"{flow.stack[-1].path} ({flow.stack[-1].kind})" if flow.stack else "the model's own forward"
            raise error(
                "import", f"can't express {getattr(node.target, '__name__', node.target)} in {where}: {reason}"
            ) from None
    flow.outputs = [values[name]() if callable(values[name]) else values[name] for name in results]
    if not flow.outputs or not all(isinstance(y, int) and not flow.batch_dims.get(y) for y in flow.outputs):
        raise error("import", "the model must return tensors that depend on its input, with the batch axis first")
    return flow
