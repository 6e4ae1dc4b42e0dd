"""PyTorch's ATen ops to the language's. Each converter takes its op's arguments by ATen's own names."""

import operator
import re
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from math import prod
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from ..diagnostics import ArchError, error
from ..ir import Shape
from ..ops.code import collapse
from .flow import Flow, Frame, Stored
from .tracing import BATCH, Trace, drop_path_rate

LARGEST = 3e38
ANY_BATCH_AXIS = ("permute", "select", "slice", "unbind", "contiguous")


class UnsupportedError(Exception):
    """Says why the op in hand has no equal in the language."""


class Call(SimpleNamespace):
    """An ATen call: its arguments, its `op` name, the `flow` to add to, and the `result` shape with the batch axis."""

    @property
    def x(self) -> int:
        value = getattr(self, "self", getattr(self, "input", None))
        require(isinstance(value, int), "it computes on weights or constants alone")
        return value  # type: ignore[return-value]

    def add(self, op: str, **arguments: Any) -> int:
        return self.flow.add(op, self.x, **arguments)

    def axis(self, dim: int, rank: int | None = None) -> int:
        dim %= rank or self.flow.shapes[self.x].rank + 1
        batch = 0 if rank else self.batch
        require(dim != batch, "it works along the batch axis")
        return dim - (dim > batch)

    @property
    def batch(self) -> int:
        return self.flow.batch_dims.get(self.x, 0)

    def cut(self, op: str, dim: int, **arguments: Any) -> int:
        """Add an op that takes part of an axis, wherever the batch axis is."""
        y = self.add(op, axis=self.axis(dim), **arguments)
        self.flow.batch_dims[y] = self.batch - (op == "select" and self.axis(dim) < self.batch)
        return y

    def owner(self, **slots: Stored | None) -> str | None:
        """The module that holds these tensors under these very names."""
        given = {slot: value for slot, value in slots.items() if value is not None}
        require(all(isinstance(v, Stored) and v.view == v.shape for v in given.values()), "its weights are computed")
        owners = {
            value.key.removesuffix(f".{slot}") if value.key.endswith(f".{slot}") else ""
            for slot, value in given.items()
        }
        require(len(owners) < 2 and "" not in owners, f"its tensors are not one submodule's {' and '.join(given)}")
        return next(iter(owners), None)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


CONVERTERS: dict[str, Callable[[Call], Any]] = {}


def converts(names: str) -> Callable[[Callable[[Call], Any]], None]:
    return lambda converter: CONVERTERS.update(dict.fromkeys(names.split(), converter))


def _sizes(value: Any) -> Any:
    return collapse(tuple(value)) if isinstance(value, list | tuple) else value


@converts("conv conv_transpose")
def _conv(call: Call) -> int:
    path = call.owner(weight=call.weight, bias=call.bias)
    settings = {
        name: _sizes(getattr(call, name))
        for name in ("stride", "padding", "output_padding", "dilation")
        if hasattr(call, name)
    }
    op, kernel = call.op, _sizes(call.weight.shape[2:])
    return call.add(
        op,
        path=path,
        out_channels=call.result[1],
        kernel_size=kernel,
        **settings,
        groups=call.groups,
        bias=bool(call.bias),
    )


@converts("linear")
def _linear(call: Call) -> int:
    path = call.owner(weight=call.weight, bias=call.bias)
    return call.add("linear", path=path, out_features=call.result[-1], bias=bool(call.bias))


@converts("batch_norm")
def _batch_norm(call: Call) -> int:
    require(call.running_mean, "it keeps no running statistics")
    path = call.owner(weight=call.weight, bias=call.bias, running_mean=call.running_mean)
    require(call.training, "it is frozen even in training")
    return call.add("batchnorm", path=path, eps=call.eps, momentum=call.momentum, affine=bool(call.weight))


@converts("layer_norm")
def _layer_norm(call: Call) -> int:
    axis = tuple(range(-len(call.normalized_shape), 0)) if len(call.normalized_shape) > 1 else -1
    settings = {"eps": call.eps, "elementwise_affine": bool(call.weight), "bias": bool(call.bias) or not call.weight}
    return call.add("layernorm", path=call.owner(weight=call.weight, bias=call.bias), axis=axis, **settings)


@converts("rms_norm")
def _rms_norm(call: Call) -> int:
    require(len(call.normalized_shape) == 1, "it spans several axes")
    eps = call.eps or torch.finfo(torch.float32).eps
    return call.add("rmsnorm", path=call.owner(weight=call.weight), eps=eps, elementwise_affine=bool(call.weight))


@converts("group_norm instance_norm")
def _group_norm(call: Call) -> int:
    require(not getattr(call, "running_mean", None), "it keeps running statistics")
    groups = {"num_groups": call.num_groups} if call.op == "group_norm" else {}
    path = call.owner(weight=call.weight, bias=call.bias)
    return call.add(call.op.replace("_", ""), path=path, **groups, eps=call.eps, affine=bool(call.weight))


@converts("prelu")
def _prelu(call: Call) -> int:
    return call.add("prelu", path=call.owner(weight=call.weight), per_channel=call.weight.shape != (1,))


@converts("whole")
def _whole(call: Call) -> int:
    module = call.modules[call.path]
    if (rate := drop_path_rate(module)) is not None:
        return call.add("droppath", p=float(f"{rate:.12g}"))
    require(module.bias_k is None and not module.add_zero_attn, "it adds keys of its own")
    settings = {"num_heads": module.num_heads, "dropout": module.dropout, "bias": module.in_proj_bias is not None}
    return call.add("attention", path=call.path, **settings)


converts("relu relu6 sigmoid tanh silu selu mish hardswish hardsigmoid abs exp log")(lambda call: call.add(call.op))
converts("gelu")(lambda call: call.add("gelu", approximate=call.approximate))
converts("leaky_relu")(lambda call: call.add("leaky_relu", negative_slope=call.negative_slope))
converts("elu")(lambda call: call.add("elu", alpha=call.alpha))
converts("neg")(lambda call: call.add("scale", factor=-1))
converts("sqrt rsqrt reciprocal square")(
    lambda call: call.add("pow", exponent={"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "square": 2}[call.op])
)
converts("softmax log_softmax")(lambda call: call.add(call.op, axis=call.axis(call.dim)))
converts("dropout feature_dropout")(
    lambda call: call.add("dropout", p=call.p, maps=call.op != "dropout") if call.train else call.x
)
converts("pixel_shuffle")(lambda call: call.add(call.op, upscale_factor=call.upscale_factor))
converts("pixel_unshuffle")(lambda call: call.add(call.op, downscale_factor=call.downscale_factor))
converts("channel_shuffle")(lambda call: call.add(call.op, groups=call.groups))
converts("contiguous clone alias to type_as _to_copy lift_fresh_copy")(lambda call: call.self)


@converts("softplus")
def _softplus(call: Call) -> int:
    require((call.beta, call.threshold) == (1, 20), "its beta or threshold is not the default")
    return call.add("softplus")


@converts("pow")
def _pow(call: Call) -> int:
    require(isinstance(call.exponent, float), "its exponent is a tensor")
    return call.add("pow", exponent=call.exponent)


@converts("hardtanh clamp clamp_min clamp_max clip")
def _clamp(call: Call) -> int:
    low, high = (getattr(call, name, getattr(call, f"{name}_val", None)) for name in ("min", "max"))
    require(all(bound is None or isinstance(bound, float) for bound in (low, high)), "its bounds are tensors")
    if low == 0 and high in (6, None):
        return call.add("relu6" if high else "relu")
    return call.add("hardtanh", min_val=-LARGEST if low is None else low, max_val=LARGEST if high is None else high)


@converts("max_pool avg_pool")
def _pool(call: Call) -> int:
    require(
        _sizes(getattr(call, "dilation", 1)) == 1 and not getattr(call, "divisor_override", None),
        "it is dilated or rescaled",
    )
    kernel, stride = _sizes(call.kernel_size), _sizes(call.stride or call.kernel_size)
    counting = {"count_include_pad": call.count_include_pad} if "avg" in call.op else {}
    settings = {
        "stride": None if stride == kernel else stride,
        "padding": _sizes(call.padding),
        "ceil_mode": call.ceil_mode,
    }
    return call.add(call.op[:3] + "pool", kernel_size=kernel, **settings, **counting)


@converts("adaptive_avg_pool adaptive_max_pool")
def _adaptive_pool(call: Call) -> Any:
    kind, size = call.op.split("_")[1], _sizes(call.output_size)
    y = (
        call.add(f"global_{kind}pool", keepdim=True)
        if size == 1
        else call.add(f"adaptive_{kind}pool", output_size=size)
    )
    return [y] if kind == "max" else y


@converts("upsample_nearest upsample_linear upsample_bilinear upsample_trilinear upsample_bicubic")
def _upsample(call: Call) -> int:
    factors = getattr(call, "scale_factors", None)
    is_whole = factors and all(float(factor).is_integer() for factor in factors)
    target = (
        {"scale_factor": _sizes([int(factor) for factor in factors])}
        if factors and is_whole
        else {"size": call.result[2:]}
    )
    return call.add(
        "upsample",
        **target,
        mode=call.op.removeprefix("upsample_"),
        align_corners=getattr(call, "align_corners", False),
    )


@converts("pad constant_pad_nd")
def _pad(call: Call) -> int:
    pairs = list(zip(call.pad[::2], call.pad[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (len(call.result) - len(pairs)) + pairs
    require(pairs[:2] == [(0, 0)] * 2 and min(call.pad) >= 0, "it crops, or pads an axis that isn't spatial")
    if not any(call.pad):
        return call.x
    padding = call.pad[0] if len(set(sum(pairs[2:], ()))) == 1 else tuple(pairs[2:])
    value = max(-LARGEST, call.value or 0.0)
    return call.add("pad", padding=padding, mode=getattr(call, "mode", "constant"), value=value)


@converts("view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as")
def _reshape(call: Call) -> Any:
    if isinstance(call.self, Stored):
        return call.self._replace(view=call.result)
    require(call.result[0] == BATCH, "it folds other axes into the batch axis")
    if call.result[1:] == call.flow.shapes[call.x].dims:
        return call.x
    return call.add("flatten") if len(call.result) == 2 else call.add("reshape", dims=call.result[1:])


@converts("expand expand_as repeat broadcast_to")
def _expand(call: Call) -> Any:
    """A merge broadcasts by itself, and so does a free parameter along the batch."""
    if isinstance(call.self, Stored):
        require(prod(call.self.view) * BATCH == prod(call.result) or call.op != "repeat", "it tiles a weight")
        return call.self._replace(view=(1,) * (len(call.result) - len(call.self.view)) + call.self.view)
    require(call.op != "repeat", "it tiles a tensor")
    return call.x


@converts("permute transpose swapaxes movedim moveaxis mT")
def _permute(call: Call) -> int:
    probe = torch.empty(tuple(range(2, 3 + call.flow.shapes[call.x].rank)), device="meta")
    order = [length - 2 for length in call.target(probe, *call.others).shape]
    y = call.add("permute", axes=tuple(call.axis(dim) for dim in order if dim != call.batch))
    call.flow.batch_dims[y] = order.index(call.batch)
    return y


@converts("mean sum amax max linalg_vector_norm")
def _reduce(call: Call) -> Any:
    if call.op == "max" and hasattr(call, "other"):
        return _merge(call, "maximum", call.self, call.other)
    require(getattr(call, "dim", None) not in (None, []), "it reduces the batch axis too")
    axes = sorted(call.axis(dim) for dim in ([call.dim] if isinstance(call.dim, int) else call.dim))
    settings = {"axis": axes[0] if len(axes) == 1 else tuple(axes), "keepdim": call.keepdim}
    if call.op == "linalg_vector_norm":
        require(0 < call.ord < torch.inf, "it is not a p-norm")
        powers = call.flow.add("pow", call.add("abs"), exponent=call.ord)
        return call.flow.add("pow", call.flow.add("sum", powers, **settings), exponent=1 / call.ord)
    return [call.add("amax", **settings)] if call.op == "max" else call.add(call.op, **settings)


converts("select")(lambda call: call.cut("select", call.dim, index=call.index))


@converts("slice narrow")
def _slice(call: Call) -> int:
    if call.result == _traced_shape(call.flow, call.x):
        return call.x
    stop = call.start + call.length if call.op == "narrow" else call.end
    stop = None if stop is None or stop >= 2**31 else stop
    return call.cut("slice", call.dim, start=call.start, stop=stop, step=getattr(call, "step", 1))


@converts("chunk split split_with_sizes unbind tensor_split")
def _split(call: Call) -> list[Callable[[], int]]:
    """Each part is made when it is first used, so that it stands beside the steps that need it."""
    stack = call.flow.stack
    call.axis(call.dim)
    lengths = [1 if call.op == "unbind" else shape[call.dim] for shape in call.result]

    def part(index: int, start: int) -> int:
        now, call.flow.stack = call.flow.stack, stack
        if call.op == "unbind":
            y = call.cut("select", call.dim, index=index)
        elif len(set(lengths)) == 1:
            y = call.cut("split", call.dim, parts=len(lengths), index=index)
        else:
            y = call.cut("slice", call.dim, start=start, stop=start + lengths[index])
        call.flow.stack = now
        return y

    return [partial(part, index, start) for index, start in enumerate(accumulate(lengths[:-1], initial=0))]


def _merge(call: Call, op: str, *operands: Any, rank: int | None = None, **arguments: Any) -> int:
    """A free parameter is given the rank of the other operands, without their batch axis."""
    require(any(isinstance(x, int) for x in operands), "it computes on weights or constants alone")
    rank, inputs = rank or len(call.result), []
    for x in operands:
        if isinstance(x, Stored):
            view = (1,) * (rank - len(x.view)) + x.view
            require(view[0] == 1, "a weight stands in for the batch axis")
            x = x._replace(view=view[1:])
        require(
            isinstance(x, Stored) or (isinstance(x, int) and call.flow.shapes[x].rank + 1 == rank),
            "its operands differ in rank",
        )
        inputs.append(x)
    return call.flow.add(op, *inputs, **arguments)


@converts("add sub mul div rsub true_divide")
def _arithmetic(call: Call) -> Any:
    if isinstance(call.self, Stored) and call.self.key.endswith("num_batches_tracked"):
        return call.self
    require(
        getattr(call, "alpha", 1) == 1 and not getattr(call, "rounding_mode", None), "it scales or rounds an operand"
    )
    op, left, right = {"rsub": "sub", "true_divide": "div"}.get(call.op, call.op), call.self, call.other
    left, right = (right, left) if call.op == "rsub" else (left, right)
    if isinstance(left, float) and isinstance(right, int):  # c - x is -x + c, and c / x is x ** -1 * c
        right = {
            "sub": partial(call.flow.add, "scale", factor=-1),
            "div": partial(call.flow.add, "pow", exponent=-1),
        }.get(op, int)(right)
        op, left, right = {"sub": "add", "div": "mul"}.get(op, op), right, left
    if not (isinstance(right, float) and isinstance(left, int)):
        return _merge(call, op, left, right)
    if op in ("add", "sub"):
        return call.flow.add("shift", left, amount=right if op == "add" else -right) if right else left
    return call.flow.add("scale", left, factor=right if op == "mul" else 1 / right) if right != 1 else left


@converts("addcmul")
def _add_product(call: Call) -> int:
    require(call.value == 1, "it scales an operand")
    return _merge(call, "add", call.self, _merge(call, "mul", call.tensor1, call.tensor2))


converts("maximum")(lambda call: _merge(call, "maximum", call.self, call.other))
converts("matmul bmm")(
    lambda call: _merge(call, "matmul", call.self, getattr(call, "other", getattr(call, "mat2", None)))
)


@converts("cat concat concatenate stack")
def _join(call: Call) -> int:
    is_stack, rank = call.op == "stack", len(call.result)
    return _merge(
        call, "stack" if is_stack else "concat", *call.tensors, rank=rank - is_stack, axis=call.axis(call.dim, rank)
    )


@converts("scaled_dot_product_attention")
def _attend(call: Call) -> int:
    require(call.attn_mask is None and not call.dropout_p, "it has a mask, a bias or dropout")
    return _merge(call, "attend", call.query, call.key, call.value, scale=call.scale, is_causal=call.is_causal)


def _stack_of(node: fx.Node) -> tuple[Frame, ...]:
    entries = node.meta.get("nn_module_stack", {}).items()
    # A slice of a Sequential shows up as a module of its own.
    return tuple(
        Frame(re.sub(r"\.?slice\([^)]*\)(\._modules)?", "", path), call, str(kind).rpartition(".")[2].strip("'>"))
        for call, (path, kind) in entries
        if path and not path.endswith(")")
    )


def _traced_shape(flow: Flow, tensor: int) -> tuple[int, ...]:
    dims, batch = flow.shapes[tensor].dims, flow.batch_dims.get(tensor, 0)
    return (*dims[:batch], BATCH, *dims[batch:])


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
        require(_traced_shape(flow, y) == call.result, "it would need a tensor to be repeated along an axis")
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
