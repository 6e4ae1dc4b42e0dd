"""Random ops. A mask that the model draws is followed until it shows itself as dropout or droppath."""

from math import isclose
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calls import Call, converts
from ..values import Dims, Traced, number, require

OTHERWISE = "it uses random numbers in a way that the language can't"


class Uniform(NamedTuple):
    """Numbers drawn evenly from `low` to `low` + 1."""

    dims: Dims
    uses: list[int]  # of this draw
    low: float = 0.0


class Mask(NamedTuple):
    """`height` with the probability `keep`, and else 0."""

    dims: Dims
    uses: list[int]
    keep: float
    height: float = 1.0


@converts("dropout feature_dropout")
def _dropout(call: Call) -> Traced:
    if not call.train:
        return call.x
    return call.add("dropout", p=call.p) if call.op == "dropout" else call.on_maps("dropout", p=call.p, maps=True)


@converts("rand rand_like uniform")
def _uniform(call: Call) -> Uniform:
    require((getattr(call, "from", 0), getattr(call, "to", 1)) == (0, 1), OTHERWISE)
    return Uniform(call.result, [])


@converts("bernoulli")
def _bernoulli(call: Call) -> Mask:
    keep = getattr(call, "p", call.self)
    if isinstance(keep, Tensor) and keep.min() == keep.max():
        keep = float(str(keep.min().cpu().numpy()))
    require(isinstance(keep, float), OTHERWISE)
    return Mask(call.result, [], keep)


@converts("randn randn_like normal")
def _normal(call: Call) -> Traced:
    mean, std = number(getattr(call, "mean", 0)), number(getattr(call, "std", 1))
    x = call.x if hasattr(call, "self") else call.traced(torch.zeros(()).expand(call.result))
    require(mean is not None and std is not None and x.batch == 0, OTHERWISE)
    y = call.apply("randn", x, when="always" if call.rehearsal.is_random_in_eval else "train")
    return call.plus(call.times(y, std or 0), mean or 0)


def _masked(call: Call, x: Traced, mask: Mask) -> Traced:
    require(x.dims == call.result and x.batch is not None and 0 < mask.keep <= 1, OTHERWISE)
    require(not mask.uses, "it uses one random mask twice")
    mask.uses.append(x.tensor)
    factor, p = mask.keep * mask.height, float(f"{1 - mask.keep:.12g}")
    if earlier := call.flow.made_by(x.tensor, "scale"):
        x, factor = x._replace(tensor=earlier.inputs[0]), factor * earlier.arguments["factor"]
    if mask.dims == x.dims:
        y = call.apply("dropout", x, p=p)
    elif x.dropped == 0 and mask.dims == (x.dims[0], *[1] * (len(x.dims) - 1)):
        y = call.apply("droppath", x, p=p)
    else:
        require(x.dropped == 0 and mask.dims == (*x.dims[:2], *[1] * (len(x.dims) - 2)), "its mask covers other axes")
        y = call.apply("dropout", x, p=p, maps=True)
    return y if isclose(factor, 1, rel_tol=1e-6) else call.times(y, factor)


def step(call: Call) -> Any:
    """Converts an op on random numbers that are on their way to being a mask."""
    left, right = (vars(call).get(name, ...) for name in ("self", "other"))
    if call.op in ("add", "mul") and isinstance(right, Uniform | Mask):
        left, right = right, left
    require(isinstance(left, Uniform | Mask), OTHERWISE)
    if call.op in ("to", "type_as", "_to_copy", "detach", "clone", "view", "reshape", "unsqueeze"):
        require(isinstance(left, Mask) or call.node.meta["val"].is_floating_point(), OTHERWISE)
        return left._replace(dims=call.result)
    amount = number(right)
    match left, call.op, amount:
        case Uniform(dims, uses, low), "add", float():
            return Uniform(dims, uses, low + amount)
        case Uniform(dims, uses, low), "lt" | "le", float():
            return Mask(dims, uses, amount - low)
        case (Uniform(dims, uses, low), "gt" | "ge", float()) | (Uniform(dims, uses, low), "floor", None):
            call.flow.keeps_high = True
            return Mask(dims, uses, low + 1 - (1 if amount is None else amount))
        case Mask(dims, uses, keep, height), "mul" | "div", float() if amount:
            return Mask(dims, uses, keep, height * amount if call.op == "mul" else height / amount)
    require(isinstance(left, Mask) and call.op == "mul", OTHERWISE)
    return _masked(call, call.traced(right), left)
