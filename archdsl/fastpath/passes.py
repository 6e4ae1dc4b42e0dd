"""Rewrites of the flat graph that help on any device. Each matches structure, and never a name."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from . import composites
from .graph import PINNED, SHAPE, argument, only_reader, replace_by, retarget


def is_all(setting: Any, number: int) -> bool:
    return all(each == number for each in setting) if isinstance(setting, tuple | list) else setting == number


def is_pointwise(conv: fx.Node) -> bool:
    has_one_tap = argument(conv, 1, "weight").meta.get(SHAPE, ())[2:] == (1, 1)
    return has_one_tap and is_all(argument(conv, 3, "stride", 1), 1) and is_all(argument(conv, 4, "padding", 0), 0)


def pool_before_convolution(graph: fx.Graph) -> None:
    """A mean pool and a 1x1 convolution are both linear, so the convolution may as well see fewer positions."""
    for conv in graph.find_nodes(op="call_function", target=F.conv2d):
        pool = only_reader(conv, F.avg_pool2d)
        is_mean = pool and is_all(argument(pool, 3, "padding", 0), 0) and argument(pool, 6, "divisor_override") is None
        if pool and is_mean and conv.args and is_pointwise(conv) and pool.all_input_nodes == [conv]:
            pool.replace_all_uses_with(conv)
            pool.update_arg(0, conv.args[0])
            conv.prepend(pool)
            conv.update_arg(0, pool)


def fold_padding(graph: fx.Graph) -> None:
    """A window's kernel pads as it reads."""
    for pad in [node for node in graph.nodes if node.target in (F.pad, torch._C._nn.pad)]:
        window = only_reader(pad, F.conv1d, F.conv2d, F.max_pool2d)
        if window and argument(pad, 2, "mode", "constant") == "constant":
            first = window.target, argument(pad, 1, "pad"), argument(pad, 3, "value"), argument(pad, 0, "input")
            retarget(window, composites.after_padding, *first, *window.args[1:], **window.kwargs)
            graph.erase_node(pad)


def _self_attention(x: Any, heads: int, dropout: float, weights: list[Any]) -> Any:
    """`x` is (tokens, images, channels)."""
    projected = F.linear(x.transpose(0, 1), *weights[:2]).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
    attended = F.scaled_dot_product_attention(projected[0], projected[1], projected[2], dropout_p=dropout)
    return F.linear(attended.transpose(1, 2).flatten(2), *weights[2:]).transpose(0, 1)


def open_attention(graph: fx.Graph) -> None:
    """Plain self-attention in `nn.MultiheadAttention` becomes its linear layers and their attention."""
    function = F.multi_head_attention_forward
    for node in graph.find_nodes(op="call_function", target=function):
        bound = inspect.signature(function).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        given, x = bound.arguments, bound.arguments["query"]
        extras = "bias_k", "add_zero_attn", "key_padding_mask", "need_weights", "attn_mask", "use_separate_proj_weight"
        is_plain = x is given["key"] is given["value"] and not any(
            given[name] for name in (*extras, "static_k", "static_v", "is_causal")
        )
        is_batched = x.target == "transpose" or len(x.meta.get(SHAPE, ())) == 3
        if (
            is_plain
            and is_batched
            and not node.meta.get(PINNED)
            and all(user.target is operator.getitem for user in node.users)
        ):
            weights = [given[f"{layer}_proj_{part}"] for layer in ("in", "out") for part in ("weight", "bias")]
            dropout = given["dropout_p"] if given["training"] else 0.0
            for user in list(node.users):
                if user.args[1] == 0:
                    replace_by(user, _self_attention, x, given["num_heads"], dropout, weights)
                else:  # the attention's weights, which are None
                    user.args = (None,), 0
            graph.erase_node(node)


def _weights_of(product: fx.Node, stack: fx.Node) -> tuple[fx.Node, int] | None:
    """In `(stack * weights.view(images, kinds, 1, ...)).sum(1)`: the weights, and the rank of the result."""
    total, view = only_reader(product, "sum"), argument(product, 1, "other")
    if not (
        total
        and product.target is operator.mul
        and product.args[0] is stack
        and getattr(view, "target", None) == "view"
    ):
        return None
    rank, known = len(view.args) - 2, view.meta.get(SHAPE)
    is_spread = rank == len(stack.meta.get(SHAPE, ())) - 1 and is_all(view.args[3:], 1) and len(view.users) == 1
    if known and (known[1] != len(argument(stack, 0, "tensors")) or len(view.args[0].meta.get(SHAPE, ())) != 2):
        return None
    is_plain_sum = total.args[1:] == (1,) and set(total.kwargs) <= {"dtype"}
    return (view.args[0], rank) if is_spread and is_plain_sum else None


def open_stacks(graph: fx.Graph) -> None:
    """The means and the weighted sum of a stack need no stack."""
    for stack in graph.find_nodes(op="call_function", target=torch.stack):
        kinds = argument(stack, 0, "tensors")
        if argument(stack, 1, "dim", 0) != 1 or not isinstance(kinds, tuple | list) or stack.meta.get(PINNED):
            continue
        for user in [user for user in stack.users if not user.meta.get(PINNED)]:
            axes, keeps = argument(user, 1, "dim"), argument(user, 2, "keepdim") or "dtype" in user.kwargs
            if user.target is getattr and user.args[1] == "dtype":
                user.update_arg(0, kinds[0])
            elif user.target == "mean" and not keeps and axes in (1, (1,)):
                replace_by(user, composites.average, kinds)
            elif user.target == "mean" and not keeps and isinstance(axes, tuple) and min(axes, default=0) > 1:
                retarget(user, composites.means, kinds, tuple(axis - 1 for axis in axes))
            elif found := _weights_of(user, stack):
                view, (total,) = user.args[1], user.users
                retarget(total, composites.weighted_sum, kinds, *found)
                graph.erase_node(user)
                graph.erase_node(view)
        if not stack.users:
            graph.erase_node(stack)


def inline_merges(graph: fx.Graph) -> None:
    for function in (composites.means, composites.weighted_sum):
        for node in graph.find_nodes(op="call_function", target=function):
            replace_by(node, function, *node.args)


def _token_operands(node: fx.Node) -> list[fx.Node] | None:
    """If a node treats each token of (images, tokens, channels) on its own: its operands that have tokens."""
    if node.meta.get(PINNED) or not node.args or len(node.meta.get(SHAPE, ())) != 3:
        return None
    if node.target in (operator.add, operator.mul):
        ranks = {x: len(x.meta[SHAPE]) if SHAPE in x.meta else None for x in node.all_input_nodes}
        return [x for x, rank in ranks.items() if rank == 3] if set(ranks.values()) <= {0, 1, 3} else None
    if node.target is F.layer_norm:
        shape = argument(node, 1, "normalized_shape")
        is_by_token = isinstance(shape, tuple | list) and len(shape) == 1
    elif node.target is F.dropout:
        is_by_token = argument(node, 1, "p") == 0 or argument(node, 2, "training") is False
    elif node.target is F.linear:
        is_by_token = len(argument(node, 1, "weight").meta.get(SHAPE, ())) == 2
    else:
        is_by_token = node.target in (F.gelu, F.relu, F.silu)
    return [node.args[0]] if is_by_token and isinstance(node.args[0], fx.Node) else None


def pick_token_first(graph: fx.Graph) -> None:
    """Where only the first token is kept, as a class token is, the layers before that may skip the others."""
    for pick in graph.find_nodes(op="call_function", target=operator.getitem):
        tokens, index = pick.args
        if index != (slice(None), 0) or type(index[1]) is not int or pick.meta.get(PINNED):
            continue
        # Each node that reads the picked token alone, with its operands that may have the others too.
        narrowed: dict[fx.Node, Any] = {pick: [tokens]}
        for node in reversed(graph.nodes):
            is_wanted = node.users and all(node in narrowed.get(user, ()) for user in node.users)
            if is_wanted and (operands := _token_operands(node)):
                narrowed[node] = operands
        del narrowed[pick]
        if not any(node.target is F.linear for node in narrowed):
            continue
        for node, operands in narrowed.items():
            for x in (x for x in operands if x not in narrowed):
                with graph.inserting_before(node):
                    node.replace_input_with(x, graph.call_function(operator.getitem, (x, index)))
            node.meta[SHAPE] = node.meta[SHAPE][::2]
        pick.replace_all_uses_with(tokens)
        graph.erase_node(pick)


PASSES: list[Callable[[fx.Graph], None]] = [
    open_attention,
    open_stacks,
    inline_merges,
    pool_before_convolution,
    fold_padding,
    pick_token_first,
]
