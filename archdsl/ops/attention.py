"""Attention, whole or from its parts."""

from math import prod
from typing import Annotated

from ..diagnostics import error
from ..ir import Shape, dims_text
from ..ir.shape import OTHER
from .arguments import Count, Flag, Fraction, MaybeNumber, Rule, rule_of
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
        self.parameters = 4 * channels**2 + (4 * channels if bias else 0)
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


ATTEND = helper('''
def attend(query: Tensor, key: Tensor, value: Tensor, heads: int, **options) -> Tensor:
    """Attention whose heads lie side by side along the last axis."""
    parts = (x.unflatten(-1, (heads, -1)).transpose(-3, -2) for x in (query, key, value))
    return F.scaled_dot_product_attention(*parts, **options).transpose(-3, -2).flatten(-2)
''')
Heads = Annotated[int | None, Rule("a whole number above 0", lambda v: v is None or rule_of(Count).accepts(v))]


class Attend(MergeOp, name="attend"):
    """Scaled dot-product attention of queries, keys and values, each (..., tokens, width). Keys may come from anywhere.

    `num_heads` splits the width into heads, and joins them again. Further branches are biases or masks, which are
    added to the scores, (..., heads, queries, keys), and broadcast from the last axis.
    """

    keeps_output = True
    first_shared = 3

    def __init__(
        self, xs: tuple[Shape, ...], scale: MaybeNumber = None, is_causal: Flag = False, num_heads: Heads = None
    ) -> None:
        query, self.heads, self.biases = xs[0], num_heads, xs[3:]
        stack = query.dims[:-2]
        is_whole = len(xs) >= 3 and all(x.rank == query.rank >= 2 and x.dims[:-2] == stack for x in xs[:3])
        if not (is_whole and query.dims[-1] == xs[1].dims[-1] and xs[1].dims[-2] == xs[2].dims[-2]):
            raise mismatch("attend needs queries, keys of their width, and a value for each key", xs)
        if num_heads and any(x.dims[-1] % num_heads for x in xs[:3]):
            raise mismatch(f"num_heads = {num_heads} must divide the widths of queries, keys and values", xs)
        self.scores = (*stack, *([num_heads] if num_heads else []), query.dims[-2], xs[1].dims[-2])
        for bias in self.biases:
            pairs = zip(bias.dims[::-1], self.scores[::-1], strict=False)
            if bias.rank > len(self.scores) or any(length not in (1, whole) for length, whole in pairs):
                raise mismatch(f"a bias of attend must broadcast to its scores, {dims_text(self.scores)}", xs)
        if is_causal and self.biases:
            raise error("argument", "attend takes either is_causal or a bias", hint="put the mask into the bias")
        self.options = ([] if scale is None else [f"scale={scale!r}"]) + (["is_causal=True"] if is_causal else [])
        self.shape = Shape((*query.dims[:-1], xs[2].dims[-1]), query.roles if num_heads else OTHER * query.rank)
        self.macs = prod(query.dims[:-1]) * xs[1].dims[-2] * (xs[1].dims[-1] + xs[2].dims[-1])
        tokens, last = query.rank - 2, query.rank - 1
        self.carries = mixing(query, last) + mixing(xs[1], tokens, last) + mixing(xs[2], tokens)
        places = (*range(tokens), *([None] if num_heads else []), tokens, None)
        self.carries += tuple(places[len(places) - bias.rank :] for bias in self.biases)

    def expression(self, *inputs: str) -> str:
        missing = (len(self.scores) - bias.rank for bias in self.biases)
        biases = [f"{x}[:{', None' * count}]" if count else x for x, count in zip(inputs[3:], missing, strict=True)]
        options = ([f"attn_mask={' + '.join(biases)}"] if biases else []) + self.options
        if self.heads:
            return f"{ATTEND}({', '.join([*inputs[:3], f'heads={self.heads}', *options])})"
        return f"F.scaled_dot_product_attention({', '.join([*inputs[:3], *options])})"
