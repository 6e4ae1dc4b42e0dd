"""Layers with weights, and ops on maps. A layer whose tensors aren't laid out as the language's is written in parts."""

from typing import Any

import torch

from ..calls import Call, converts, sizes
from ..values import Traced, permuted, require, reshaped
from .arithmetic import reduced, variance


def _with_weights(call: Call, op: str, x: Traced, *weights: Any, **arguments: Any) -> int:
    given = [call.traced(tensor) for tensor in weights if tensor is not None]
    require(all(w.batch is None and w.tensor in call.flow.fixed for w in given), "its weights depend on the input")
    return call.flow.add(op, x.tensor, *(w.tensor for w in given), **arguments)


@converts("conv conv_transpose")
def _conv(call: Call) -> Traced:
    x, path = call.x, call.owner(weight=call.weight, bias=call.bias)
    require(x.batch in (0, None), "the batch axis is not its input's first")
    names = ("stride", "padding", "output_padding", "dilation", "groups")
    settings = {name: sizes(getattr(call, name)) for name in names if hasattr(call, name)}
    if path and (x.dropped == 0 or (x.batch is None and x.dims[0] == 1)):
        widths = {"out_channels": call.result[1], "kernel_size": sizes(call.weight.dims[2:])}
        return call.on_maps(call.op, path=path, **widths, **settings, bias=call.bias is not None)
    require(call.op == "conv", "its weights are computed or shared, or other axes are folded into its batch")
    return x._replace(tensor=_with_weights(call, "conv_with", x, call.weight, call.bias, **settings), dims=call.result)


def linear(call: Call, x: Traced, weight: Any, bias: Any, path: str | None = None) -> Traced:
    x.axis(-1)
    if path:
        y = call.flow.add("linear", x.tensor, path=path, out_features=weight.dims[0], bias=bias is not None)
    else:
        y = _with_weights(call, "linear_with", x, weight, bias)
    return x._replace(tensor=y, dims=(*x.dims[:-1], call.flow.dims[y][-1]))


converts("linear")(
    lambda call: linear(call, call.x, call.weight, call.bias, call.owner(weight=call.weight, bias=call.bias))
)


def _per_channel(call: Call, tensor: Any) -> Traced:
    return reshaped(call.flow, call.traced(tensor), (call.result[1], *[1] * (len(call.result) - 2)))


def _affine(call: Call, y: Traced, per_channel: bool) -> Traced:
    for op, tensor in (("mul", call.weight), ("add", getattr(call, "bias", None))):
        if tensor is not None:
            y = call.merge(op, y, _per_channel(call, tensor) if per_channel else tensor)
    return y


def _standardized(call: Call, x: Traced, dims: list[int]) -> Traced:
    """`x` with a mean of 0 and a variance of 1 over `dims`."""
    if dims == list(range(dims[0], len(x.dims))):
        axes = sizes([x.axis(dim) - len(x.own) for dim in dims])
        return call.apply("layernorm", x, axis=axes, eps=call.eps, elementwise_affine=False)
    spread = call.apply("pow", call.plus(variance(call, x, dims, 0, True), call.eps), exponent=-0.5)
    return call.merge("mul", call.merge("sub", x, reduced(call, "mean", x, dims, True)), spread)


@converts("batch_norm")
def _batch_norm(call: Call) -> Traced:
    x, others = call.x, [0, *range(2, len(call.result))]
    if not call.training:  # frozen even in training
        spread = call.apply("pow", call.plus(_per_channel(call, call.running_var), call.eps), exponent=-0.5)
        y = call.merge("mul", call.merge("sub", x, _per_channel(call, call.running_mean)), spread)
        return _affine(call, y, True)
    if call.running_mean is None:
        require(x.batch is None, "it keeps no running statistics")
        return _affine(call, _standardized(call, x, others[x.dims[0] == 1 :]), True)
    path = call.owner(weight=call.weight, bias=call.bias, running_mean=call.running_mean)
    require(path and (call.weight is None) == (call.bias is None), "its tensors are not those of one batch norm")
    require(x.batch not in (1, None), "its batch is not the model's")
    settings: dict[str, Any] = {"eps": call.eps, "momentum": call.momentum, "affine": call.weight is not None}
    order = [0, 1, *others[1:]] if x.dropped == 0 else [1, *others]
    y = permuted(call.flow, x, order)
    tensor = y.tensor if len(y.own) <= 4 else call.flow.reshape(y.tensor, (*y.own[:3], y.own[3] * y.own[4]))
    tensor = call.flow.add("batchnorm", tensor, path=path, **settings)
    return permuted(call.flow, y._replace(tensor=call.flow.reshape(tensor, y.own)), order)


@converts("layer_norm")
def _layer_norm(call: Call) -> Traced:
    dims = list(range(len(call.result)))[-len(call.normalized_shape) :]
    if call.weight is not None and (path := call.owner(weight=call.weight, bias=call.bias)):
        axes = sizes([call.x.axis(dim) - len(call.x.own) for dim in dims])
        return call.add("layernorm", path=path, axis=axes, eps=call.eps, bias=call.bias is not None)
    return _affine(call, _standardized(call, call.x, dims), False)


@converts("rms_norm")
def _rms_norm(call: Call) -> Traced:
    require(len(call.normalized_shape) == 1, "it spans several axes")
    call.x.axis(-1)
    path, eps = call.owner(weight=call.weight), call.eps or torch.finfo(torch.float32).eps
    y = call.add("rmsnorm", path=path, eps=eps, elementwise_affine=bool(path))
    return y if path else _affine(call, y, False)


@converts("group_norm instance_norm")
def _group_norm(call: Call) -> Traced:
    require(getattr(call, "running_mean", None) is None, "it keeps running statistics")
    x, groups = call.x, getattr(call, "num_groups", call.result[1])
    if x.dropped != 0:
        grouped = reshaped(call.flow, x, (x.dims[0], groups, x.dims[1] // groups, *x.dims[2:]))
        y = _standardized(call, grouped, list(range(2, len(grouped.dims))))
        return _affine(call, reshaped(call.flow, y, x.dims), True)
    path = call.owner(weight=call.weight, bias=call.bias) if None not in (call.weight, call.bias) else None
    settings = {"num_groups": groups} if call.op == "group_norm" else {}
    y = call.add(call.op.replace("_", ""), path=path, **settings, eps=call.eps, affine=bool(path))
    return y if path else _affine(call, y, True)


@converts("_weight_norm")
def _weight_norm(call: Call) -> Traced:
    v = call.traced(call.v)
    others = [dim for dim in range(len(v.dims)) if dim != call.dim]
    return call.merge("mul", call.merge("div", v, reduced(call, "vector_norm", v, others, True)), call.g)


@converts("prelu")
def _prelu(call: Call) -> Traced:
    if (path := call.owner(weight=call.weight)) and (call.x.dropped == 0 or call.weight.dims == (1,)):
        return call.add("prelu", path=path, per_channel=call.weight.dims != (1,))
    slope = call.traced(call.weight)
    slope = slope if slope.dims in ((), (1,)) else _per_channel(call, slope)
    return call.merge("sub", call.add("relu"), call.merge("mul", call.apply("relu", call.times(call.x, -1)), slope))


@converts("whole")
def _whole(call: Call) -> Traced:
    x, module = call.x, call.weights.modules[call.path]
    if not isinstance(module, torch.nn.MultiheadAttention):
        return call.add("droppath", p=0.0)
    require(x.dropped == (0 if module.batch_first else 1), "other axes are folded into its batch")
    settings = {"num_heads": module.num_heads, "dropout": module.dropout, "bias": module.in_proj_bias is not None}
    return call.add("attention", path=call.path, **settings)


@converts("max_pool avg_pool")
def _pool(call: Call) -> Traced:
    is_plain = sizes(getattr(call, "dilation", 1)) == 1 and not getattr(call, "divisor_override", None)
    require(is_plain, "it is dilated or rescaled")
    kernel, stride = sizes(call.kernel_size), sizes(call.stride or call.kernel_size)
    counting = {"count_include_pad": call.count_include_pad} if "avg" in call.op else {}
    settings = {"stride": None if stride == kernel else stride, "padding": sizes(call.padding), **counting}
    return call.on_maps(call.op[:3] + "pool", kernel_size=kernel, **settings, ceil_mode=call.ceil_mode)


@converts("adaptive_avg_pool adaptive_max_pool")
def _adaptive_pool(call: Call) -> Any:
    kind, size = call.op.split("_")[1], sizes(call.output_size)
    if size == 1:
        y = call.on_maps(f"global_{kind}pool", keepdim=True)
    else:
        y = call.on_maps(f"adaptive_{kind}pool", output_size=size)
    return [y] if kind == "max" else y


@converts("upsample_nearest upsample_linear upsample_bilinear upsample_trilinear upsample_bicubic")
def _upsample(call: Call) -> Traced:
    factors, target = getattr(call, "scale_factors", None), {"size": call.result[2:]}
    if factors and all(float(factor).is_integer() for factor in factors):
        target = {"scale_factor": sizes([int(factor) for factor in factors])}
    elif factors and not getattr(call, "align_corners", False):  # PyTorch places its samples by the factor
        lengths = zip(call.x.dims[2:], factors, call.result[2:], strict=True)
        require(all(abs(old * factor - new) < 1e-6 for old, factor, new in lengths), "its factor leaves a fraction")
    mode, corners = call.op.removeprefix("upsample_"), getattr(call, "align_corners", False)
    return call.on_maps("upsample", **target, mode=mode, align_corners=corners)


converts("pixel_shuffle")(lambda call: call.on_maps(call.op, upscale_factor=call.upscale_factor))
converts("pixel_unshuffle")(lambda call: call.on_maps(call.op, downscale_factor=call.downscale_factor))


@converts("channel_shuffle")
def _channel_shuffle(call: Call) -> Traced:
    require(call.x.dropped == 0, "its batch is not the model's")
    return call.add("channel_shuffle", groups=call.groups)
