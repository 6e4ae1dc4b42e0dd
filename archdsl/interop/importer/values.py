"""What a node of a trace stands for while it is converted."""

from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from ...ops.literals import MAX_PACKED, pack
from .flow import Flow
from .tracing import BATCH

Dims = tuple[int, ...]
LONGEST_LIST = 32  # values; more are packed


class UnsupportedError(Exception):
    """Says why the op in hand has no equal in the language."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


class Traced(NamedTuple):
    """A tensor of the flow, as the model has it.

    The language keeps the batch in an axis of its own, first. The model has it in axis `batch`, perhaps folded in with
    other values: `outer` of those come before it. What is left of that axis stays in its place, unless it is 1 long.
    """

    tensor: int
    dims: Dims
    batch: int | None  # None for what is computed from weights and constants alone
    outer: int = 1

    @property
    def dropped(self) -> int | None:
        """The model's axis that the flow's tensor lacks."""
        return self.batch if self.batch is not None and self.dims[self.batch] == BATCH else None

    @property
    def own(self) -> Dims:
        """The lengths of the flow's tensor."""
        lengths = (length // BATCH if axis == self.batch else length for axis, length in enumerate(self.dims))
        return tuple(length for axis, length in enumerate(lengths) if axis != self.dropped)

    def place(self, dim: int) -> int:
        return dim - (self.dropped is not None and dim > self.dropped)

    def axis(self, dim: int) -> int:
        """The flow's axis for one of the model's, along which an op works."""
        dim %= len(self.dims)
        require(dim != self.batch, "it works along the batch axis")
        return self.place(dim)


class Stored(NamedTuple):
    """A parameter or buffer, perhaps viewed in another shape."""

    key: str
    dims: Dims
    tensor: Tensor
    learns: bool


def reshaped(flow: Flow, x: Traced, dims: Dims) -> Traced:
    y = x._replace(dims=dims)
    if x.batch is not None:
        before = prod(x.dims[: x.batch]) * x.outer
        outers = (divmod(before, prod(dims[:axis])) for axis in range(len(dims)))
        places = [(axis, n) for axis, (n, rest) in enumerate(outers) if not rest and dims[axis] % (n * BATCH) == 0]
        require(places, "it mixes the values of different samples")
        y = y._replace(batch=places[0][0], outer=places[0][1])
    return y._replace(tensor=flow.reshape(x.tensor, y.own))


def permuted(flow: Flow, x: Traced, order: list[int]) -> Traced:
    tensor = flow.permute(x.tensor, tuple(x.place(dim) for dim in order if dim != x.dropped))
    batch = None if x.batch is None else order.index(x.batch)
    return Traced(tensor, tuple(x.dims[dim] for dim in order), batch, x.outer)


def literal_of(tensor: Tensor, whole: bool) -> dict[str, Any]:
    """The arguments by which `constant` or `take` has these values."""
    tensor = tensor.detach().cpu().long() if whole else tensor.detach().cpu().float()
    name, shape = "indices" if whole else "values", tuple(tensor.shape)
    require(tensor.numel(), "it uses an empty tensor")

    def nested(part: Tensor) -> Any:
        if part.dim():
            return tuple(map(nested, part))
        return int(part) if whole else float(str(part.numpy()))  # the shortest decimal of the same float32

    if tensor.isfinite().all():
        if tensor.min() == tensor.max():
            return {name: nested(tensor.flatten()[0]), "shape": shape or None}
        if tensor.numel() <= LONGEST_LIST:
            is_row = tensor.dim() > 1 and tensor.numel() == max(shape)
            return {name: nested(tensor.flatten() if is_row else tensor), "shape": shape if is_row else None}
    require(tensor.numel() <= MAX_PACKED, f"it uses a constant of more than {MAX_PACKED:,} values")
    return {name: pack(tensor.flatten().tolist(), whole), "shape": shape}


def constant(flow: Flow, tensor: Tensor) -> Traced:
    """Code such as `torch.zeros(batch, 8)` repeats a constant for each sample, and then one sample's is enough."""
    x = Traced(-1, tuple(tensor.shape), None)
    for axis, length in enumerate(x.dims):
        if length and length % BATCH == 0:
            samples = tensor.unflatten(axis, (BATCH, -1))
            if samples.equal(samples.narrow(axis, 0, 1).expand_as(samples)):
                x, tensor = x._replace(batch=axis), samples.select(axis, 0)
                break
    return x._replace(tensor=flow.add("constant", **literal_of(tensor.reshape(x.own), whole=False)))


def number(value: Any) -> float | None:
    """`value` as a float, if it is one number and not stored."""
    is_number = isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
    return float(value) if is_number else None
