"""An ATen call as a converter sees it, and the list of converters."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...ops.code import collapse
from .flow import Flow
from .tracing import BATCH
from .values import Dims, Stored, Traced, constant, require, reshaped
from .weights import Weights


class Call(SimpleNamespace):
    """Holds the call's arguments by ATen's own names. A constant is a `Tensor`."""

    op: str  # its name, without the number of axes or the mark of an in-place op
    flow: Flow
    weights: Weights
    result: Any  # its lengths in the trace, or a list of them

    @property
    def x(self) -> Traced:
        if "first" not in vars(self):
            self.first = self.traced(getattr(self, "self", getattr(self, "input", None)))
        return self.first

    def traced(self, value: Any) -> Traced:
        """Any operand as a tensor of the flow."""
        if isinstance(value, Stored):
            if value.key not in self.weights.sources:
                op, arguments = self.weights.source_of(value)
                self.weights.sources[value.key] = self.flow.add(op, path=value.key, **arguments)
            whole = Traced(self.weights.sources[value.key], tuple(value.tensor.shape), None)
            return reshaped(self.flow, whole, value.dims)
        if isinstance(value, int | float | Tensor):
            return constant(self.flow, torch.as_tensor(value))
        require(isinstance(value, Traced), "it uses random numbers in a way that the language can't")
        return value

    def apply(self, op: str, x: Traced, dims: Dims | None = None, **arguments: Any) -> Traced:
        """Add an op that leaves the batch where it is."""
        return x._replace(tensor=self.flow.add(op, x.tensor, **arguments), dims=dims or x.dims)

    def add(self, op: str, **arguments: Any) -> Traced:
        return self.apply(op, self.x, self.result, **arguments)

    def times(self, x: Traced, factor: float) -> Traced:
        return x._replace(tensor=self.flow.scale(x.tensor, factor))

    def plus(self, x: Traced, amount: float) -> Traced:
        return self.apply("shift", x, amount=amount) if amount else x

    def on_maps(self, op: str, **arguments: Any) -> Traced:
        """Add an op for a batch of maps. Whatever else lies along the batch axis joins the channels."""
        x, dims = self.x, self.result[0] if isinstance(self.result, list) else self.result
        require(x.batch in (0, None), "the batch axis is not its input's first")
        maps = x.tensor if x.dropped == 0 else self.flow.reshape(x.tensor, (x.own[0] * x.dims[1], *x.dims[2:]))
        y, made = x._replace(dims=dims), self.flow.add(op, maps, **arguments)
        return y._replace(tensor=made if x.dropped == 0 else self.flow.reshape(made, y.own))

    def aligned(self, operands: Sequence[Any]) -> list[Traced]:
        """The operands with equal ranks and the batch in one place, as PyTorch broadcasts them."""
        xs = list(map(self.traced, operands))
        rank = max(len(x.dims) for x in xs)
        xs = [reshaped(self.flow, x, (1,) * (rank - len(x.dims)) + x.dims) for x in xs]
        layouts = {(x.batch, x.outer, x.dims[x.batch]) for x in xs if x.batch is not None}
        require(len(layouts) < 2, "it mixes the values of different samples")
        for batch, outer, length in layouts:
            for index, x in enumerate(xs):
                if x.batch is None:
                    require(x.dims[batch] == 1, "it treats each place in the batch differently")
                    own = x.dims[:batch] + x.dims[batch + (length == BATCH) :]
                    dims = (*x.dims[:batch], length, *x.dims[batch + 1 :])
                    xs[index] = Traced(self.flow.reshape(x.tensor, own), dims, batch, outer)
        return xs

    def merge(self, op: str, *operands: Any) -> Traced:
        """Add a merge that works value by value."""
        xs = self.aligned(operands)
        dims = tuple(map(max, zip(*(x.dims for x in xs), strict=True)))
        y, tensors = xs[0]._replace(dims=dims), [x.tensor for x in xs]
        # A merge broadcasts by itself.
        bare = [item.inputs[0] if (item := self.flow.made_by(x, "expand")) else x for x in tensors]
        if tuple(map(max, zip(*(self.flow.dims[x] for x in bare), strict=True))) == y.own:
            tensors = bare
        return y._replace(tensor=self.flow.add(op, *tensors))

    def owner(self, **slots: Any) -> str | None:
        """The module that holds just these tensors under these very names, for ops that use them as this one does."""
        return self.weights.owner({slot: value for slot, value in slots.items() if value is not None})


CONVERTERS: dict[str, Callable[[Call], Any]] = {}


def converts(names: str) -> Callable[[Callable[[Call], Any]], None]:
    return lambda converter: CONVERTERS.update(dict.fromkeys(names.split(), converter))


def sizes(value: Any) -> Any:
    return collapse(tuple(value)) if isinstance(value, list | tuple) else value
