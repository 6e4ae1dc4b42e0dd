"""Ops that work value by value, and reductions."""

from math import inf, isfinite, prod
from typing import Any

import torch
from torch import Tensor

from ..calls import Call, converts, sizes
from ..values import Stored, Traced, number, require

converts("relu relu6 sigmoid tanh silu selu mish hardswish hardsigmoid abs exp log sin cos erf")(
    lambda call: call.add(call.op)
)
converts("gelu")(lambda call: call.add("gelu", approximate=call.approximate))
converts("leaky_relu")(lambda call: call.add("leaky_relu", negative_slope=call.negative_slope))
converts("neg")(lambda call: call.times(call.x, -1))
converts("sqrt rsqrt reciprocal square")(
    lambda call: call.add("pow", exponent={"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "square": 2}[call.op])
)
converts("softmax log_softmax")(lambda call: call.add(call.op, axis=call.x.axis(call.dim)))
converts("log_sigmoid")(lambda call: call.times(call.apply("softplus", call.times(call.x, -1)), -1))
converts("contiguous clone alias lift_fresh_copy")(lambda call: call.self)


@converts("detach")
def _detach(call: Call) -> Any:
    return call.self if isinstance(call.self, Stored) and not call.self.learns else call.add("detach")


@converts("to type_as _to_copy")
def _cast(call: Call) -> Any:
    before, after = (node.meta["val"].dtype for node in (call.node.args[0], call.node))
    is_exact = after in (before, torch.float32, torch.float64, call.rehearsal.dtype)
    require(is_exact or not (before.is_floating_point or after == torch.bool), f"it rounds to {after}")
    return call.self


@converts("elu celu")
def _elu(call: Call) -> Traced:
    require((getattr(call, "scale", 1), getattr(call, "input_scale", 1)) == (1, 1), "it is rescaled")
    require(call.op == "elu" or call.alpha == 1, "its alpha is not 1")
    return call.add("elu", alpha=call.alpha)


@converts("softplus")
def _softplus(call: Call) -> Traced:
    require(call.threshold == 20, "its threshold is not the default")
    return call.times(call.apply("softplus", call.times(call.x, call.beta)), 1 / call.beta)


@converts("pow")
def _pow(call: Call) -> Traced:
    if (exponent := number(call.exponent)) is not None:
        return call.apply("pow", call.x, exponent=exponent)
    return call.merge("power", call.self, call.exponent)


def _extreme(call: Call, is_max: bool, left: Any, right: Any) -> Traced:
    return call.merge("maximum" if is_max else "minimum", left, right)


@converts("hardtanh clamp clamp_min clamp_max clip")
def _clamp(call: Call) -> Traced:
    bounds = [getattr(call, name, getattr(call, f"{name}_val", None)) for name in ("min", "max")]
    low, high = (value if value is not None and isfinite(value) else None for value in map(number, bounds))
    if call.op == "hardtanh" and (low, high) == (0, 6):
        return call.add("relu6")
    if call.op == "hardtanh" and None not in (low, high):
        return call.add("hardtanh", min_val=low, max_val=high)
    y = call.x if low is high is None else call.apply("clamp", call.x, min=low, max=high)
    for bound, is_max in zip(bounds, (True, False), strict=True):
        if bound is not None and number(bound) is None:
            y = _extreme(call, is_max, y, bound)
    return y


converts("maximum minimum")(lambda call: _extreme(call, call.op == "maximum", call.self, call.other))


def _finite(value: Any) -> float | None:
    found = number(value)
    return found if found is not None and isfinite(found) else None


def combined(call: Call, op: str, left: Any, right: Any) -> Traced:
    """`left op right`, where either may be a number."""
    if (constant := _finite(right)) is not None and (constant or op != "div"):
        x = call.traced(left)
        if op in ("add", "sub"):
            return call.plus(x, constant if op == "add" else -constant)
        return call.times(x, constant if op == "mul" else 1 / constant)
    if _finite(left) is None or number(right) is not None:
        return _normalized(call, left, right) if op == "div" else call.merge(op, left, right)
    x = call.traced(right)  # c - x is -x + c, and c / x is x ** -1 * c
    x = call.times(x, -1) if op == "sub" else call.apply("pow", x, exponent=-1) if op == "div" else x
    return combined(call, "add" if op in ("add", "sub") else "mul", x, left)


def _normalized(call: Call, left: Any, right: Any) -> Traced:
    """`left / right`, which may be the end of `F.normalize`."""
    y = call.merge("div", left, right)
    x, below = call.flow.makers[y.tensor].inputs
    clamp = call.flow.made_by(below, "clamp")
    norm = clamp and call.flow.made_by(clamp.inputs[0], "vector_norm")
    if not (clamp and norm and norm.inputs == [x] and norm.arguments["keepdim"] and clamp.arguments["max"] is None):
        return y
    p, axis, eps = norm.arguments.get("p", 2), norm.arguments["axis"], clamp.arguments["min"]
    return (
        y._replace(tensor=call.flow.add("normalize", x, p=p, axis=axis, eps=eps))
        if type(axis) is int and eps > 0
        else y
    )


@converts("add sub mul div rsub true_divide")
def _arithmetic(call: Call) -> Any:
    if isinstance(call.self, Stored) and call.self.key.endswith("num_batches_tracked"):
        return call.self
    require(not getattr(call, "rounding_mode", None), "it rounds")
    op, left, right = {"rsub": "sub", "true_divide": "div"}.get(call.op, call.op), call.self, call.other
    left, right = (right, left) if call.op == "rsub" else (left, right)
    if (alpha := getattr(call, "alpha", 1)) != 1:
        right = call.times(call.traced(right), alpha)
    y = combined(call, op, left, right)
    return y if y.dims == call.result else call.aligned([y, torch.zeros([1] * len(call.result))])[0]


@converts("addcmul addcdiv")
def _add_product(call: Call) -> Traced:
    product = combined(call, call.op[4:], call.tensor1, call.tensor2)
    return combined(call, "add", call.self, call.times(product, call.value))


@converts("lerp")
def _lerp(call: Call) -> Traced:
    return combined(call, "add", call.x, combined(call, "mul", combined(call, "sub", call.end, call.x), call.weight))


converts("where")(lambda call: call.merge("where", call.condition, call.self, call.other))
converts("masked_fill")(lambda call: call.merge("where", call.mask, call.value, call.self))


@converts("eq ne logical_not bitwise_not")
def _zero_test(call: Call) -> Traced:
    """Of a stored mask."""
    require(call.x.tensor in call.flow.fixed and number(getattr(call, "other", 0)) == 0, "the language has no such op")
    require(call.op != "bitwise_not" or call.node.meta["val"].dtype == torch.bool, "the language has no such op")
    is_ne = call.op == "ne"
    return call.merge("where", call.x, float(is_ne), float(not is_ne))


def reduced(call: Call, op: str, x: Traced, dims: list[int], keepdim: bool, **arguments: Any) -> Traced:
    axes, dims = sorted(map(x.axis, dims)), [dim % len(x.dims) for dim in dims]
    lengths = tuple(1 if dim in dims else n for dim, n in enumerate(x.dims) if keepdim or dim not in dims)
    batch = x.batch if keepdim or x.batch is None else x.batch - sum(dim < x.batch for dim in dims)
    return Traced(call.flow.add(op, x.tensor, **arguments, axis=sizes(axes), keepdim=keepdim), lengths, batch, x.outer)


def _dims(call: Call) -> list[int]:
    dims = getattr(call, "dim", None)
    return [dims] if isinstance(dims, int) else list(dims or range(len(call.x.dims)))


@converts("mean sum amax amin max min")
def _reduce(call: Call) -> Any:
    if hasattr(call, "other"):
        return _extreme(call, call.op == "max", call.self, call.other)
    sign, op = -1 if "min" in call.op else 1, call.op if call.op in ("mean", "sum") else "amax"
    y = call.times(reduced(call, op, call.times(call.x, sign), _dims(call), getattr(call, "keepdim", False)), sign)
    return [y] if isinstance(call.result, list) else y


@converts("linalg_vector_norm norm")
def _vector_norm(call: Call) -> Traced:
    p = getattr(call, "ord", getattr(call, "p", None))
    require(p is None or 0 < p < inf, "it is not a p-norm")
    return reduced(call, "vector_norm", call.x, _dims(call), getattr(call, "keepdim", False), p=p or 2)


def variance(call: Call, x: Traced, dims: list[int], correction: float, keepdim: bool) -> Traced:
    squares = call.apply("pow", call.merge("sub", x, reduced(call, "mean", x, dims, True)), exponent=2)
    count = prod(x.dims[dim] for dim in dims)
    require(count > correction, "it has too few values")
    return call.times(reduced(call, "mean", squares, dims, keepdim), count / (count - correction))


@converts("var std var_mean std_mean")
def _variance(call: Call) -> Any:
    correction, keepdim = getattr(call, "correction", getattr(call, "unbiased", None)), getattr(call, "keepdim", False)
    y = variance(call, call.x, _dims(call), 1 if correction is None else correction, keepdim)
    y = call.apply("pow", y, exponent=0.5) if call.op.startswith("std") else y
    return [y, reduced(call, "mean", call.x, _dims(call), keepdim)] if call.op.endswith("mean") else y


@converts("zero fill")
def _fill(call: Call) -> Tensor:
    value = number(getattr(call, "value", 0))
    require(value is not None, "it fills with a computed value")
    return torch.full(call.result, value or 0.0)
