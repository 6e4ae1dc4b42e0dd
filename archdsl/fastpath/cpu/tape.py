"""Arithmetic, sums and slices of expressions, and their gradients, which are expressions too.

So a backward pass is scheduled by the same rules as the forward one, and no norm, gate or residual needs one written.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import torch

from ...kernels.cpu import rows
from ...kernels.cpu.activations import ACTIVATIONS
from ...kernels.cpu.formulas import View
from ...kernels.cpu.program import Buffer, Extent
from .expressions import Expression, combined, constant, dependencies, maps_in, unstored
from .schedule import Schedule, buffer_for

# A longer formula than this, or one that reads more maps, is stored, so that a long chain is not computed ever again.
MOST_STEPS, MOST_MAPS = 24, 4

Operand = Expression | float


class Tape:
    def __init__(self, trains: bool) -> None:
        self.trains, self.schedule = trains, Schedule()
        self.entries: list[tuple[Sequence[Expression], Callable[..., None]]] = []
        self.gradients: dict[Expression, Expression] = {}
        self._parts: dict[Expression, list[tuple[int, Expression]]] = defaultdict(list)  # the gradients of slices
        self._sums: dict[tuple[Expression, Extent], Expression] = {}
        self._moments: dict[Expression, tuple[Expression, Expression, Expression]] = {}

    @property
    def is_backward(self) -> bool:
        return self.schedule.backward_start is not None

    def record(
        self, results: Sequence[Expression], operands: Sequence[Expression], backward: Callable[..., None]
    ) -> None:
        """`backward` takes the gradient of each result, and passes on those of the operands with `add_gradient`."""
        depends_on = 0 if self.is_backward else dependencies(operands)
        for result in results:
            result.depends_on = depends_on
        if depends_on:
            self.entries.append((results, backward))

    def run_backward(self) -> None:
        for results, backward in reversed(self.entries):
            gradients = [self.gradient_of(result) for result in results]
            if any(gradients):
                backward(*(g or self.widened(0, y.extent) for g, y in zip(gradients, results, strict=True)))

    def add_gradient(self, x: Expression, gradient: Expression) -> None:
        """`gradient` may be larger than `x`, which was then broadcast."""
        if x.depends_on:
            gradient = self.total(gradient, x.extent)
            if x in self.gradients:
                gradient = self.add(self.gradients[x], gradient)
                if x.extent.pixels > 1:
                    self.schedule.store_if_free(gradient)
            self.gradients[x] = gradient

    def gradient_of(self, x: Expression) -> Expression | None:
        if parts := self._parts.pop(x, None):
            edges = sorted({0, x.channels, *(edge for start, g in parts for edge in (start, start + g.channels))})
            pieces = []
            for low, high in pairwise(edges):
                over = [
                    self.slice(g, low - start, high - low) for start, g in parts if start <= low < start + g.channels
                ]
                pieces.append(
                    reduce(self.add, over) if over else self.widened(0, x.extent._replace(channels=high - low))
                )
            self.add_gradient(x, self.join(pieces, x.dtype))
        return self.gradients.get(x)

    def _made(
        self, op: str, operands: Sequence[Operand], backward: Callable[..., None], detail: Any = None
    ) -> Expression:
        """`backward` takes the result, the operands and the result's gradient."""
        given = [x if isinstance(x, Expression) else constant(x) for x in operands]
        for x in given:
            steps, reads = unstored(x)
            if len(steps) > MOST_STEPS or sum(each.extent == x.extent for each in reads) > MOST_MAPS:
                self.schedule.store(x)
        y = combined(op, *given, detail=detail)
        self.record([y], given, partial(backward, y, *given))
        return y

    def _shared(self, y: Expression, g: Expression) -> None:
        """A gradient that goes to two maps is stored, unless it is cheap to compute twice."""
        if all(x.depends_on and x.extent == y.extent for x in y.operands) and y.extent.pixels > 1:
            if maps_in(g) > 1:
                self.schedule.store(g)
            self.schedule.store_if_free(g)

    def add(self, a: Operand, b: Operand) -> Expression:
        def backward(y: Expression, a: Expression, b: Expression, g: Expression) -> None:
            self._shared(y, g)
            self.add_gradient(b, g)
            self.add_gradient(a, g)

        return self._made("add", (a, b), backward)

    def sub(self, a: Operand, b: Operand) -> Expression:
        def backward(y: Expression, a: Expression, b: Expression, g: Expression) -> None:
            self._shared(y, g)
            if b.depends_on:
                self.add_gradient(b, self.apply("neg", self.total(g, b.extent)))
            self.add_gradient(a, g)

        return self._made("sub", (a, b), backward)

    def mul(self, a: Operand, b: Operand) -> Expression:
        def backward(y: Expression, a: Expression, b: Expression, g: Expression) -> None:
            self._shared(y, g)
            for x, other in ((a, b), (b, a)):
                if x.depends_on:
                    self.add_gradient(x, self.mul(g, other))

        return self._made("mul", (a, b), backward)

    def div(self, a: Operand, b: Operand) -> Expression:
        def backward(y: Expression, a: Expression, b: Expression, g: Expression) -> None:
            self._shared(y, g)
            if b.depends_on:
                self.add_gradient(b, self.div(self.apply("neg", self.total(self.mul(g, y), b.extent)), b))
            self.add_gradient(a, self.div(g, b))

        return self._made("div", (a, b), backward)

    def apply(self, name: str, x: Expression, *settings: Any) -> Expression:
        def backward(y: Expression, x: Expression, g: Expression) -> None:
            gradient = combined("gradient", g, y if ACTIVATIONS[name].from_output else x, detail=(name, *settings))
            self.add_gradient(x, gradient)

        return self._made("apply", (x,), backward, (name, *settings))

    def widened(self, x: Operand, extent: Extent) -> Expression:
        if isinstance(x, Expression) and x.extent == extent:
            return x
        y = self._made("same", (x,), lambda y, x, g: self.add_gradient(x, g))
        y.extent = extent
        return y

    def for_kernel(self, pieces: Sequence[Expression]) -> list[Expression]:
        """A prologue reads one map. What is made of several is stored, or a backward pass would read all again."""
        for x in pieces:
            if not self.is_backward and maps_in(x) > 1:
                self.schedule.store(x)
        return list(pieces)

    def for_product(self, pieces: Sequence[Expression]) -> list[Expression]:
        """With no backward pass to keep raw results for, a kernel is fastest on maps that need no prologue."""
        if not self.trains and len(pieces) == 1:
            self.schedule.store_if_free(pieces[0])
        return self.for_kernel(pieces)

    def total(self, x: Expression, extent: Extent) -> Expression:
        """`x`, summed over each axis that is 1 in `extent`."""
        if x.extent == extent:
            return x
        if extent.channels < x.channels:
            return self.reduce_channels(self.total(x, extent._replace(channels=x.channels)), is_max=False)
        if (x, extent) not in self._sums:
            self._sums[x, extent] = (self.is_backward and self._simplified_total(x, extent)) or self._new_total(
                x, extent
            )
        return self._sums[x, extent]

    def _simplified_total(self, x: Expression, extent: Extent) -> Expression | None:
        """Sums of sums and of multiples come from sums that are often there already."""

        def is_steady(operand: Expression) -> bool:
            return operand.extent.images <= extent.images and operand.extent.pixels <= extent.pixels

        def total(operand: Expression) -> Expression:
            if is_steady(operand):
                return self.widened(self.mul(operand, x.extent.rows // extent.rows), extent)
            return self.total(self.widened(operand, x.extent), extent)

        if x.op == "same" and (is_steady(x.operands[0]) or x.operands[0].extent == x.extent):
            return total(x.operands[0])
        if x.op == "mul" and any(map(is_steady, x.operands)):
            factor, other = sorted(x.operands, key=is_steady, reverse=True)
            return self.mul(factor, total(other))
        if x.op == "add" and not x.stored:
            return self.add(*map(total, x.operands))
        return None

    def _new_total(self, x: Expression, extent: Extent) -> Expression:
        if self.is_backward or not self.trains:
            self.schedule.store(x)  # for whatever else needs it. If nothing does, the store is dropped.
        view = View(Buffer(extent))
        position = self.schedule.output("sum", self.for_kernel([x])[0], view).stage.position
        y = self.schedule.leaf(view, extent, position)
        self.record([y], [x], lambda g: self.add_gradient(x, self.widened(g, x.extent)))
        return y

    def moments(self, x: Expression) -> tuple[Expression, Expression, Expression]:
        """Each channel's mean and variance, and `x` less its mean. All the norms that read `x` share them."""
        if x in self._moments:
            return self._moments[x]
        extent, buffer = Extent(1, 1, x.channels), Buffer(Extent(1, 1, 2 * x.channels))
        position = self.schedule.output("moments", self.for_kernel([x])[0], View(buffer)).stage.position
        mean, variance = (self.schedule.leaf(View(buffer, start), extent, position) for start in (0, x.channels))

        def backward(d_mean: Expression, d_variance: Expression) -> None:
            slope, offset = self.mul(d_variance, 2 / x.extent.rows), self.mul(d_mean, 1 / x.extent.rows)
            self.add_gradient(x, self.add(self.mul(centred, slope), offset))

        self.record([mean, variance], [x], backward)
        centred = self.sub(x, mean)
        self._sums[centred, extent] = self.widened(0, extent)
        self._moments[x] = mean, variance, centred
        return self._moments[x]

    def reduce_channels(self, x: Expression, is_max: bool) -> Expression:
        """Each row's sum, or its maximum, which is taken for a constant."""
        out = Buffer(x.extent._replace(channels=1))
        (y,) = self.schedule.kernel(
            lambda program, sources, *_: rows.reduce(program.phase, sources[0], out, is_max),
            [self.for_kernel([x])],
            writes=[out],
        )[1]
        if not is_max:
            self.record([y], [x], lambda g: self.add_gradient(x, self.widened(g, x.extent)))
        return y

    def slice(self, x: Expression, start: int, channels: int) -> Expression:
        if channels == x.channels:
            return x
        view, position, _ = self.schedule.store(x)
        y = self.schedule.leaf(view._replace(start=view.start + start), x.extent._replace(channels=channels), position)
        self.record([y], [x], lambda g: self._parts[x].append((start, g)))
        return y

    def cut(self, pieces: Sequence[Expression], start: int, channels: int) -> list[Expression]:
        """Some channels of a concatenation."""
        found = []
        for x, first in zip(pieces, starts_of(pieces), strict=True):
            low, high = max(start, first), min(start + channels, first + x.channels)
            if low < high:
                found.append(self.slice(x, low - first, high - low))
        return found

    def join(self, pieces: Sequence[Expression], dtype: torch.dtype) -> Expression:
        """A concatenation that is really made."""
        if len(pieces) == 1:
            return pieces[0]
        extent = pieces[0].extent._replace(channels=sum(x.channels for x in pieces))
        buffer = buffer_for(extent, dtype)
        y = self.schedule.leaf(View(buffer), extent, self.write(pieces, buffer))
        self.record([y], pieces, partial(self.add_gradients, pieces))
        return y

    def write(self, pieces: Sequence[Expression], buffer: Buffer) -> tuple[int, ...]:
        """Returns the position of the last stage that writes."""
        views = (View(buffer, start) for start in starts_of(pieces))
        return max(self.schedule.output("store", x, view).stage.position for x, view in zip(pieces, views, strict=True))

    def add_gradients(self, pieces: Sequence[Expression], gradient: Expression) -> None:
        for x, start in zip(pieces, starts_of(pieces), strict=True):
            self.add_gradient(x, self.slice(gradient, start, x.channels))


def starts_of(pieces: Sequence[Expression]) -> list[int]:
    return list(accumulate((x.channels for x in pieces[:-1]), initial=0))
