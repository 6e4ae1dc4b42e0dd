"""Products whose weights come from branches, and so may be computed, constant or shared."""

import re
from math import prod

from ..diagnostics import error
from ..ir import Shape
from ..ir.shape import OTHER
from .arguments import Count, Extent, Padding
from .base import AxisMap, MergeOp
from .code import collapse
from .convolution import Conv, Linear
from .merges import mismatch


def _require_weights(name: str, xs: tuple[Shape, ...], ranks: tuple[int, ...], layout: str) -> None:
    if len(xs) not in (2, 3) or xs[1].rank not in ranks or any(bias.dims != xs[1].dims[:1] for bias in xs[2:]):
        raise mismatch(f"{name} needs its input, weights of {layout}, and perhaps a bias for each output", xs)


def _operands(x: str, *weights: str) -> list[str]:
    """Every sample has the same weights, so the first one's serve."""
    return [x, *(f"{tensor}[0]" for tensor in weights)]


class ConvWith(MergeOp, name="conv_with"):
    """Convolves the first branch with the weights of the second, and adds the bias of a third, if any.

    These are laid out as `conv`'s, and can't depend on the input. One more axis before the maps is treated as a batch.
    """

    family = "convolution"
    first_shared, needs_fixed_weights = 1, True

    def __init__(
        self, xs: tuple[Shape, ...], stride: Extent = 1, padding: Padding = 0, dilation: Extent = 1, groups: Count = 1
    ) -> None:
        _require_weights(self.name, xs, (3, 4, 5), "outputs x inputs x kernel")
        x, (outputs, inputs, *kernel) = xs[0], xs[1].dims
        self.stack = x.dims[:1] if x.rank == xs[1].rank else ()
        maps = Shape.of_maps(*x.dims[1:]) if self.stack else x
        if maps.rank != xs[1].rank - 1 or maps.dims[0] != inputs * groups:
            raise mismatch(f"these weights need {inputs * groups} channels and {len(kernel)} spatial axes", xs)
        self.conv = conv = Conv(maps, outputs, tuple(kernel), stride, padding, dilation, groups)
        self.shape = Shape((*self.stack, *conv.shape.dims), OTHER * len(self.stack) + conv.shape.roles)
        self.macs, self.scrambles = prod(self.stack) * conv.macs, bool(self.stack)
        settings = {"stride": (stride, 1), "padding": (padding, 0), "dilation": (dilation, 1), "groups": (groups, 1)}
        self.options = [
            f"{name}={collapse(value) if type(value) is tuple else value!r}"
            for name, (value, default) in settings.items()
            if value != default
        ]

    def expression(self, *inputs: str) -> str:
        x = f"{inputs[0]}.flatten(0, 1)" if self.stack else inputs[0]
        call = f"F.conv{self.conv.rank}d({', '.join([*_operands(x, *inputs[1:]), *self.options])})"
        return f"{call}.unflatten(0, {inputs[0]}.shape[:2])" if self.stack else call

    def axis_maps(self) -> list[AxisMap]:
        return self.conv.axis_maps()


class LinearWith(MergeOp, name="linear_with"):
    """`linear` of the first branch, with the weights of the second and the bias of a third, if any.

    These are laid out as `linear`'s, and can't depend on the input.
    """

    family = "linear"
    first_shared, needs_fixed_weights = 1, True

    def __init__(self, xs: tuple[Shape, ...]) -> None:
        _require_weights(self.name, xs, (2,), "outputs x inputs")
        if xs[0].dims[-1:] != xs[1].dims[1:]:
            raise mismatch(f"these weights need {xs[1].dims[1]} values along the last axis", xs)
        linear = Linear(xs[0], xs[1].dims[0])
        self.shape, self.macs, self.carries = linear.shape, linear.macs, linear.carries

    def expression(self, *inputs: str) -> str:
        return f"F.linear({', '.join(_operands(*inputs))})"


class Einsum(MergeOp, name="einsum"):
    """Sums of products of the branches, with a letter for each axis but the batch: `einsum('nc,mc->nm')`."""

    def __init__(self, xs: tuple[Shape, ...], equation: str) -> None:
        found = re.fullmatch(r"([a-zA-Z,]*)->([a-zA-Z]*)", equation.replace(" ", ""))
        if not found:
            raise error("argument", f"{equation!r} is not an equation such as 'nc,mc->nm'")
        self.terms, self.result = terms, result = found[1].split(","), found[2]
        if [len(term) for term in terms] != [x.rank for x in xs]:
            raise mismatch(f"{equation!r} needs a term for each branch, with a letter for each axis but the batch", xs)
        lengths: dict[str, int] = {}
        roles: dict[str, str] = {}
        for term, x in zip(terms, xs, strict=True):
            own: dict[str, int] = {}
            for letter, length, role in zip(term, x.dims, x.roles, strict=True):
                known = lengths.get(letter, 1)
                if own.setdefault(letter, length) != length or (length != known and 1 not in (length, known)):
                    raise mismatch(f"the axes called {letter} differ in length", xs)
                lengths[letter] = max(length, known)
                if roles.get(letter, OTHER) == OTHER:
                    roles[letter] = role
        if len(set(result)) < len(result) or not lengths.keys() >= set(result):
            raise error("argument", f"each letter of the result {result!r} must come once, and from a branch")
        self.shape = Shape(tuple(lengths[letter] for letter in result), "".join(roles[letter] for letter in result))
        self.carries = tuple(tuple(result.index(a) if a in result else None for a in term) for term in terms)
        held = set(terms[0])
        for index, term in enumerate(terms[1:], 2):  # from left to right
            later = set(result).union(*terms[index:])
            if summed := (held & set(term)) - later:
                self.macs += prod(lengths[letter] for letter in summed | ((held | set(term)) & later))
            held = (held | set(term)) & later

    def expression(self, *inputs: str) -> str:
        equation = ",".join(f"...{term}" for term in self.terms) + f"->...{self.result}"
        return f'torch.einsum("{equation}", {", ".join(inputs)})'
