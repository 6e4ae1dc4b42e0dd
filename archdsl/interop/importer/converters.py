"""PyTorch's ATen ops to the language's. Each converter takes its op's arguments by ATen's own names."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from math import prod
from types import SimpleNamespace
from typing import Any

import torch

from ...ops.code import collapse
from .flow import Stored
from .tracing import BATCH, drop_path_rate

LARGEST = 3e38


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
    if call.result == call.flow.traced_shape(call.x):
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
