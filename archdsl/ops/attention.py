"""Attention, whole or from its parts."""

from math import prod
from typing import Annotated

from ..diagnostics import error
from ..ir import Shape
from ..ir.shape import OTHER
from .arguments import Count, Flag, Fraction, Rule
from .base import MergeOp, Op, mixing
from .code import Call, Setting, helper, width
from .merges import mismatch

SELF_ATTENTION = helper("""
class SelfAttention(nn.MultiheadAttention):
    def __init__(self, channels: int, heads: int, **options) -> None:
        super().__init__(channels, heads, batch_first=True, **options)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x, x, x, need_weights=False)[0]
""")


class Attention(Op, name="attention"):
    """Multi-head self-attention over tokens, with the keys of `nn.MultiheadAttention`."""

    family = "linear"
    mixes_positions = True

    def __init__(self, x: Shape, num_heads: Count, dropout: Fraction = 0.0, bias: Flag = True) -> None:
        if x.rank != 2:
            raise error(
                "shape", f"attention needs tokens by channels, but its input is {x}", hint="put tokens before it"
            )
        count, channels = x.dims
        if channels % num_heads:
            raise error("argument", f"num_heads = {num_heads} must divide the {channels} channels")
        self.shape, self.heads, self.dropout, self.bias = x, num_heads, dropout, bias
        self.parameters = 4 * channels * (channels + bias)
        self.macs = 4 * count * channels**2 + 2 * count**2 * channels
        self.kept_bytes = 4 * 5 * x.values

    def module(self) -> Call:
        settings = Setting("dropout", self.dropout, 0.0), Setting("bias", self.bias, True)
        return Call(SELF_ATTENTION, width("channels", self.shape.dims[1]), Setting("heads", self.heads), *settings)

    def caption(self) -> str:
        return f"attention, {self.heads} heads"


class Matmul(MergeOp, name="matmul"):
    """The matrix product of two branches, over their last two axes."""

    def __init__(self, xs: tuple[Shape, ...]) -> None:
        if (
            len(xs) != 2
            or min(x.rank for x in xs) < 2
            or xs[0].dims[:-2] != xs[1].dims[:-2]
            or xs[0].dims[-1] != xs[1].dims[-2]
        ):
            raise mismatch("matmul needs an n x k and then a k x m matrix, or equal stacks of them", xs)
        self.shape = Shape((*xs[0].dims[:-1], xs[1].dims[-1]), OTHER * xs[0].rank)
        self.macs = xs[0].values * xs[1].dims[-1]
        self.carries = mixing(xs[0], xs[0].rank - 1) + mixing(xs[1], xs[1].rank - 2)

    def expression(self, *inputs: str) -> str:
        return " @ ".join(inputs)


Scale = Annotated[float | None, Rule("a number", lambda v: v is None or type(v) in (int, float))]


class Attend(MergeOp, name="attend"):
    """Scaled dot-product attention of three branches: queries, keys and values, each (heads, tokens, width)."""

    keeps_output = True

    def __init__(self, xs: tuple[Shape, ...], scale: Scale = None, is_causal: Flag = False) -> None:
        is_whole = (
            len(xs) == 3
            and xs[0].rank >= 2
            and all(x.rank == xs[0].rank and x.dims[:-2] == xs[0].dims[:-2] for x in xs)
        )
        if not (is_whole and xs[0].dims[-1] == xs[1].dims[-1] and xs[1].dims[-2] == xs[2].dims[-2]):
            raise mismatch("attend needs queries, keys of their width, and a value for each key", xs)
        self.options = f", scale={scale!r}" * (scale is not None) + ", is_causal=True" * is_causal
        self.shape = Shape((*xs[0].dims[:-1], xs[2].dims[-1]), OTHER * xs[0].rank)
        self.macs = prod(xs[0].dims[:-1]) * xs[1].dims[-2] * (xs[1].dims[-1] + xs[2].dims[-1])
        tokens, last = xs[0].rank - 2, xs[0].rank - 1
        self.carries = mixing(xs[0], last) + mixing(xs[1], tokens, last) + mixing(xs[2], tokens)

    def expression(self, *inputs: str) -> str:
        return f"F.scaled_dot_product_attention({', '.join(inputs)}{self.options})"
