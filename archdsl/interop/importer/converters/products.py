"""Matrix products and attention."""

from math import inf
from string import ascii_letters
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..calls import Call, converts
from ..values import Traced, permuted, require, reshaped
from .arithmetic import combined
from .layers import linear
from .movement import expanded, taps


def _is_matmul(terms: list[str], result: str, dims: list[tuple[int, ...]]) -> bool:
    if len(terms) != 2 or len(result) < 2 or dims[0][:-2] != dims[1][:-2] or dims[0][-1:] != dims[1][-2:-1]:
        return False
    inner = terms[0][-1:]
    return inner not in result and terms == [result[:-1] + inner, result[:-2] + inner + result[-1]]


def _einsum(call: Call, terms: list[str], result: str, xs: list[Traced]) -> Traced:
    lengths: dict[str, int] = {}
    for term, x in zip(terms, xs, strict=True):
        lengths |= {letter: max(length, lengths.get(letter, 1)) for letter, length in zip(term, x.dims, strict=True)}
    layouts = {(term[x.batch], x.outer) for term, x in zip(terms, xs, strict=True) if x.batch is not None}
    require(len(layouts) < 2 and all(letter in result for letter, _ in layouts), "it mixes different samples")
    y, tensors = Traced(-1, tuple(lengths[letter] for letter in result), None), [x.tensor for x in xs]
    for letter, outer in layouts:
        y = y._replace(batch=result.index(letter), outer=outer)
        for index, (term, x) in enumerate(zip(terms, xs, strict=True)):
            if x.batch is None and letter in term:
                require(x.dims[term.index(letter)] == 1, "it treats each place in the batch differently")
                own = tuple(length for length, its in zip(x.dims, term, strict=True) if its != letter)
                tensors[index], terms[index] = call.flow.reshape(x.tensor, own), term.replace(letter, "")
        if y.dropped is not None:
            terms, result = [term.replace(letter, "") for term in terms], result.replace(letter, "")
    if _is_matmul(terms, result, [call.flow.dims[tensor] for tensor in tensors]):
        return y._replace(tensor=call.flow.add("matmul", *tensors))
    return y._replace(tensor=call.flow.add("einsum", *tensors, equation=f"{','.join(terms)}->{result}"))


@converts("einsum")
def _written_einsum(call: Call) -> Traced:
    xs, (left, arrow, result) = list(map(call.traced, call.tensors)), call.equation.replace(" ", "").partition("->")
    terms = left.split(",")
    counts = [len(x.dims) - len(term.replace("...", "")) for term, x in zip(terms, xs, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in call.equation)[: max(counts)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, counts, strict=True)]
    return _einsum(call, terms, result.replace("...", spare), xs)


def _matmul(call: Call, left: Any, right: Any) -> Traced:
    a, b = call.traced(left), call.traced(right)
    if len(b.dims) == 2 and b.batch is None and a.batch is not None:
        return linear(call, a, permuted(call.flow, b, [1, 0]), None)
    stack = "abcdefgh"[: max(len(a.dims), len(b.dims), 2) - 2]
    rows, columns = "n" if len(a.dims) > 1 else "", "m" if len(b.dims) > 1 else ""
    terms = [f"{stack}{rows}k"[-len(a.dims) :], f"{stack}k{columns}"[-len(b.dims) :]]
    return _einsum(call, terms, stack + rows + columns, [a, b])


converts("matmul linalg_matmul")(lambda call: _matmul(call, call.self, call.other))
converts("mm bmm")(lambda call: _matmul(call, call.self, call.mat2))


@converts("addmm baddbmm")
def _add_product(call: Call) -> Traced:
    pair = (call.mat1, call.mat2) if call.op == "addmm" else (call.batch1, call.batch2)
    y = call.times(_matmul(call, *pair), call.alpha)
    return combined(call, "add", y, call.times(call.x, call.beta)) if call.beta else y


@converts("col2im")
def _fold(call: Call) -> Traced:
    """Each axis is summed into place by a matrix of zeros and ones."""
    require(len(call.result) == 4, "its input has no batch axis")
    spreads = []
    for axis, length in enumerate(call.result[2:]):
        padding = call.padding[axis % len(call.padding)]
        spreads.append(F.one_hot(taps(call, axis, length), length + 2 * padding)[..., padding : padding + length])
    (high, rows, _), (wide, columns, _) = (spread.shape for spread in spreads)
    x = reshaped(call.flow, call.x, (*call.result[:2], high, wide, rows, columns))
    x = _einsum(call, ["bcijyx", "iyh"], "bcjhx", [x, call.traced(spreads[0])])
    return _einsum(call, ["bcjhx", "jxw"], "bchw", [x, call.traced(spreads[1])])


@converts("scaled_dot_product_attention")
def _attend(call: Call) -> Traced:
    require(not call.enable_gqa, "its heads share keys")
    bias, mask = call.attn_mask, call.node.kwargs.get("attn_mask", [*call.node.args[3:], None][0])
    if mask is not None and mask.meta["val"].dtype == torch.bool:
        bias = torch.where(bias, 0.0, -inf) if isinstance(bias, Tensor) else call.merge("where", bias, 0.0, -inf)
    if isinstance(bias, Tensor) and not bias.any():
        bias = None
    xs = call.aligned([call.query, call.key, call.value, *([] if bias is None else [bias])])
    xs[0].axis(-1), xs[0].axis(-2)
    query, key, value = (expanded(call, x, (*call.result[:-2], *x.dims[-2:])) for x in xs[:3])
    if not call.dropout_p:
        tensors = (x.tensor for x in (query, key, value, *xs[3:]))
        y = call.flow.add("attend", *tensors, scale=call.scale, is_causal=call.is_causal)
        return query._replace(tensor=y, dims=call.result)
    rank = len(key.dims)
    scores = _matmul(call, query, permuted(call.flow, key, [*range(rank - 2), rank - 1, rank - 2]))
    scores = call.times(scores, call.scale or key.dims[-1] ** -0.5)
    if call.is_causal:
        bias = torch.full(scores.dims[-2:], -inf).triu(1)
    scores = scores if bias is None else call.merge("add", scores, bias)
    weights = call.apply("softmax", scores, axis=scores.axis(-1))
    return _matmul(call, call.apply("dropout", weights, p=call.dropout_p), value)
