"""Ops that rearrange, cut, repeat and join tensors."""

from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..calls import Call, converts, sizes
from ..tracing import BATCH
from ..values import Dims, Stored, Traced, literal_of, permuted, require, reshaped


@converts("view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as")
def _reshape(call: Call) -> Any:
    if isinstance(call.self, Stored):
        return call.self._replace(dims=call.result)
    return reshaped(call.flow, call.x, call.result)


@converts("permute transpose swapaxes swapdims movedim moveaxis mT t numpy_T")
def _permute(call: Call) -> Traced:
    probe = torch.empty(tuple(range(2, 2 + len(call.x.dims))), device="meta")
    return permuted(call.flow, call.x, [length - 2 for length in call.node.target(probe, *call.node.args[1:]).shape])


def expanded(call: Call, x: Traced, dims: Dims) -> Traced:
    """`x` broadcast to `dims`. A weight that is repeated for each sample needs no op."""
    x = reshaped(call.flow, x, (1,) * (len(dims) - len(x.dims)) + x.dims)
    along = [axis for axis, length in enumerate(dims) if x.dims[axis] == 1 and length % BATCH == 0]
    if x.batch is None and along:
        x = x._replace(dims=(*x.dims[: along[0]], dims[along[0]], *x.dims[along[0] + 1 :]), batch=along[0])
        own = list(call.flow.dims[x.tensor])
        x = x._replace(tensor=call.flow.reshape(x.tensor, tuple(n for i, n in enumerate(own) if i != x.dropped)))
    y = x._replace(dims=dims)
    return y if call.flow.dims[x.tensor] == y.own else y._replace(tensor=call.flow.add("expand", x.tensor, dims=y.own))


converts("expand expand_as broadcast_to")(lambda call: expanded(call, call.x, call.result))


@converts("copy")
def _copy(call: Call) -> Traced:
    return expanded(call, call.traced(call.src), call.result)


@converts("repeat tile")
def _repeat(call: Call) -> Traced:
    lengths = (1,) * (len(call.result) - len(call.x.dims)) + call.x.dims
    pairs = [(new // old, old) for old, new in zip(lengths, call.result, strict=True)]
    # Only an axis that is both long and repeated needs an axis for its copies.
    wide = [
        part
        for times, old in pairs
        for part in ([(times, 1), (old, old)] if min(times, old) > 1 else [(times * old, old)])
    ]
    x = reshaped(call.flow, call.x, tuple(old for _, old in wide))
    return reshaped(call.flow, expanded(call, x, tuple(new for new, _ in wide)), call.result)


def _resized(dims: Dims, dim: int, *lengths: int) -> Dims:
    dim %= len(dims)
    return (*dims[:dim], *lengths, *dims[dim + 1 :])


def _replaced(x: Traced, tensor: int, dim: int, lengths: Dims) -> Traced:
    """`x`, after an op has put axes of `lengths` in the place of `dim`."""
    is_later = x.batch is not None and x.batch > dim % len(x.dims)
    batch = x.batch + len(lengths) - 1 if x.batch is not None and is_later else x.batch
    return Traced(tensor, _resized(x.dims, dim, *lengths), batch, x.outer)


def _selected(call: Call, x: Traced, dim: int, index: int) -> Traced:
    return _replaced(x, call.flow.add("select", x.tensor, index=index, axis=x.axis(dim)), dim, ())


def _sliced(call: Call, x: Traced, dim: int, start: int | None, stop: int | None, step: int = 1) -> Traced:
    length = len(range(x.dims[dim])[start:stop:step])
    if length == x.dims[dim]:
        return x
    bounds = {"start": start or None, "stop": None if stop is None or stop >= 2**31 else stop, "step": step}
    return call.apply("slice", x, _resized(x.dims, dim, length), **bounds, axis=x.axis(dim))


converts("select")(lambda call: _selected(call, call.x, call.dim, call.index))


def _span(call: Call) -> slice:
    if call.op == "slice":
        return slice(call.start, call.end, call.step)
    start = (call.index if call.op == "select" else call.start) % call.x.dims[call.dim]
    return slice(start, start + getattr(call, "length", 1), 1)


@converts("slice narrow")
def _slice(call: Call) -> Any:
    if isinstance(call.self, Stored) and call.self.dims == call.result:
        return call.self
    span = _span(call)
    return _sliced(call, call.x, call.dim, span.start, span.stop, span.step)


def overwritten(call: Call, part: Any) -> Traced:
    """The input of `call`, a slice or a select, with `part` in the place of what that cuts out."""
    x, kept = call.x, range(call.x.dims[call.dim])[_span(call)]
    require(kept.step == 1, "it writes to every other entry")
    middle = reshaped(call.flow, call.traced(part), _resized(x.dims, call.dim, len(kept)))
    before = [_sliced(call, x, call.dim, None, kept.start)] if kept.start else []
    after = [_sliced(call, x, call.dim, kept.stop, None)] if kept.stop < x.dims[call.dim] else []
    return _joined(call, [*before, middle, *after], call.dim) if before or after else middle


def _part(call: Call, dim: int, lengths: list[int], index: int) -> Traced:
    if len(set(lengths)) == 1 < len(lengths):
        dims = _resized(call.x.dims, dim, lengths[0])
        return call.apply("split", call.x, dims, parts=len(lengths), index=index, axis=call.x.axis(dim))
    ends = [0, *accumulate(lengths)]
    return _sliced(call, call.x, dim, ends[index], ends[index + 1] if index + 1 < len(lengths) else None)


@converts("chunk split split_with_sizes tensor_split")
def _split(call: Call) -> list[Any]:
    lengths = [dims[call.dim] for dims in call.result]
    return [
        _part(call, call.dim, lengths, i) if lengths[i] else torch.empty(dims) for i, dims in enumerate(call.result)
    ]


converts("unbind")(lambda call: [_selected(call, call.x, call.dim, index) for index in range(len(call.result))])


@converts("glu")
def _glu(call: Call) -> Traced:
    value, gate = (_part(call, call.dim, [call.result[call.dim]] * 2, index) for index in (0, 1))
    return call.merge("mul", value, call.apply("sigmoid", gate))


def _joined(call: Call, operands: list[Any], dim: int) -> Traced:
    xs = call.aligned(operands)
    tensor = call.flow.add("concat", *(x.tensor for x in xs), axis=xs[0].axis(dim))
    return _replaced(xs[0], tensor, dim, (sum(x.dims[dim] for x in xs),))


@converts("cat concat concatenate")
def _concatenate(call: Call) -> Traced:
    filled = [x for x, node in zip(call.tensors, call.node.args[0], strict=True) if node.meta["val"].numel()]
    return _joined(call, filled, call.dim)


@converts("stack")
def _stack(call: Call) -> Traced:
    xs, dim = call.aligned(call.tensors), call.dim % len(call.result)
    batch = xs[0].batch + 1 if xs[0].batch is not None and xs[0].batch >= dim else xs[0].batch
    y = Traced(-1, call.result, batch, xs[0].outer)
    return y._replace(tensor=call.flow.add("stack", *(x.tensor for x in xs), axis=y.axis(dim)))


@converts("roll")
def _roll(call: Call) -> Traced:
    require(call.dims, "it rolls the flattened tensor")
    return call.add("roll", shifts=sizes(call.shifts), axis=tuple(map(call.x.axis, call.dims)))


def _padded(call: Call, x: Traced, pairs: dict[int, tuple[int, int]], value: float) -> Traced:
    pairs = {dim: pair for dim, pair in sorted(pairs.items()) if any(pair)}
    if not pairs:
        return x
    dims = tuple(length + sum(pairs.get(dim, ())) for dim, length in enumerate(x.dims))
    axes = tuple(map(x.axis, pairs))
    return call.apply("pad", x, dims, padding=_amounts(list(pairs.values())), value=max(-3e38, value), axis=axes)


def _amounts(pairs: list[tuple[int, int]]) -> Any:
    return pairs[0][0] if len({side for pair in pairs for side in pair}) == 1 else tuple(pairs)


@converts("pad constant_pad_nd")
def _pad(call: Call) -> Traced:
    pairs = list(zip(call.pad[::2], call.pad[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (len(call.result) - len(pairs)) + pairs
    if getattr(call, "mode", "constant") == "constant":
        return _padded(call, call.x, dict(enumerate(pairs)), call.value or 0.0)
    require(pairs[:2] == [(0, 0)] * 2, "it copies values along an axis that isn't spatial")
    return call.on_maps("pad", padding=_amounts(pairs[2:]), mode=call.mode)


def _taken(call: Call, x: Traced, dim: int, index: Any) -> Traced:
    require(isinstance(index, Stored | Tensor), "its indices are computed from the input or from weights")
    is_stored = isinstance(index, Stored)
    values = index.tensor if is_stored else index
    require(values.dtype != torch.bool, "it picks by a mask")
    arguments = {**literal_of(values, whole=True), "axis": x.axis(dim), "stored": is_stored}
    tensor = call.flow.add("take", x.tensor, path=index.key if is_stored else None, **arguments)
    y = _replaced(x, tensor, dim, tuple(values.shape))
    return reshaped(call.flow, y, _resized(x.dims, dim, *index.dims)) if is_stored else y


converts("index_select")(lambda call: reshaped(call.flow, _taken(call, call.x, call.dim, call.index), call.result))


@converts("embedding")
def _embedding(call: Call) -> Traced:
    require(call.padding_idx < 0 and not call.scale_grad_by_freq, "it changes its gradients")
    return _taken(call, call.traced(call.weight), 0, call.indices)


@converts("index")
def _index(call: Call) -> Traced:
    x, dims = call.x, [dim for dim, index in enumerate(call.indices) if index is not None]
    if len(dims) == 1:
        return _taken(call, x, dims[0], call.indices[dims[0]])
    indices = call.indices[dims[0] : dims[-1] + 1]
    require(all(isinstance(index, Tensor) for index in indices), "its indices are not constants of neighbouring axes")
    lengths = x.dims[dims[0] : dims[-1] + 1]
    flat = sum(index % lengths[at] * prod(lengths[at + 1 :]) for at, index in enumerate(indices))
    return _taken(
        call, reshaped(call.flow, x, (*x.dims[: dims[0]], prod(lengths), *x.dims[dims[-1] + 1 :])), dims[0], flat
    )


@converts("flip")
def _flip(call: Call) -> Traced:
    y = call.x
    for dim in call.dims:
        y = _taken(call, y, dim, torch.arange(y.dims[dim]).flip(0))
    return y


@converts("repeat_interleave")
def _repeat_each(call: Call) -> Traced:
    require(isinstance(call.repeats, int) and call.dim is not None, "its counts differ, or it flattens")
    x, length = call.x, call.x.dims[call.dim]
    y = reshaped(call.flow, x, _resized(x.dims, call.dim, length, 1))
    return reshaped(call.flow, expanded(call, y, _resized(x.dims, call.dim, length, call.repeats)), call.result)


@converts("unfold")
def _unfold(call: Call) -> Traced:
    dim, rank = call.dimension % len(call.x.dims), len(call.result)
    y = _taken(call, call.x, dim, torch.arange(call.x.dims[dim]).unfold(0, call.size, call.step))
    return permuted(call.flow, y, [*range(dim + 1), *range(dim + 2, rank), dim + 1])


def taps(call: Call, axis: int, length: int) -> Tensor:
    """For `unfold` and `fold`: the position in the padded axis of each tap of each window."""
    kernel, dilation, padding, stride = (
        value[axis % len(value)] for value in (call.kernel_size, call.dilation, call.padding, call.stride)
    )
    return torch.arange(length + 2 * padding).unfold(0, dilation * (kernel - 1) + 1, stride)[:, ::dilation].T


@converts("im2col")
def _patches(call: Call) -> Traced:
    x = call.x
    require(len(x.dims) == 4, "its input has no batch axis")
    y = _padded(call, x, {2 + axis: (call.padding[axis % len(call.padding)],) * 2 for axis in (0, 1)}, 0.0)
    y = _taken(call, _taken(call, y, 3, taps(call, 1, x.dims[3])), 2, taps(call, 0, x.dims[2]))
    return reshaped(call.flow, permuted(call.flow, y, [0, 1, 2, 4, 3, 5]), call.result)
