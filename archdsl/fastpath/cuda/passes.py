"""The rewrites for a GPU. Each replaces some nodes by a call into `functions`."""

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ...kernels.triton import Norm, Stages
from .. import composites
from ..graph import SHAPE, argument, followed_by, name_of, only_reader, retarget
from ..passes import is_all, is_pointwise, open_stacks
from ..plan import Plan
from . import functions


def _is_maps(node: fx.Node) -> bool:
    return len(node.meta.get(SHAPE, ())) == 4


def _pool_side(pool: fx.Node | None) -> int | None:
    """Of a mean pool whose square windows lie edge to edge."""
    if pool is None:
        return None
    kernel = argument(pool, 1, "kernel_size")
    side = kernel[0] if isinstance(kernel, tuple | list) else kernel
    is_tiling = (
        is_all(kernel, side)
        and is_all(argument(pool, 2, "stride") or side, side)
        and is_all(argument(pool, 3, "padding", 0), 0)
    )
    is_mean = not argument(pool, 4, "ceil_mode") and argument(pool, 6, "divisor_override") is None
    return side if type(side) is int and is_tiling and is_mean else None


def fused_norms(graph: fx.Graph) -> Iterator[fx.Node]:
    """Batch norm, ReLU, a 1x1 convolution and a mean pool, as far as they follow each other, as one node."""
    for norm in graph.find_nodes(op="call_function", target=F.batch_norm):
        names = "input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"
        x, mean, variance, gamma, beta, *settings = (argument(norm, index, name) for index, name in enumerate(names))
        if not _is_maps(x) or None in (mean, variance, *settings) or (gamma is None) != (beta is None):
            continue
        relu = only_reader(norm, F.relu)
        conv = only_reader(relu or norm, F.conv2d)
        conv = conv if conv and is_pointwise(conv) and argument(conv, 6, "groups", 1) == 1 else None
        pool = only_reader(conv or relu or norm, F.avg_pool2d)
        side = _pool_side(pool)
        chain = [node for node in (norm, relu, conv, pool if side else None) if node]
        weights = (conv.args[1], argument(conv, 2, "bias")) if conv else (None, None)
        operands = None, [x], Norm(mean, variance, *settings), (gamma, beta, *weights), Stages(bool(relu), side or 1)
        with graph.inserting_before(chain[-1]):
            step = graph.call_function(functions.normalize, operands)
            chain[-1].replace_all_uses_with(graph.call_function(operator.getitem, (step, 0)), propagate_meta=True)
        for node in reversed(chain):
            graph.erase_node(node)
        yield step


def dense_runs(graph: fx.Graph) -> Iterator[fx.Node]:
    """Batch norms over a growing concatenation read its pieces where they lie, and share their statistics."""
    pieces: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.find_nodes(op="call_function", target=torch.cat):
        if _is_maps(node) and argument(node, 1, "dim", 0) == 1:
            pieces[node] = [piece for each in argument(node, 0, "tensors") for piece in pieces.get(each, [each])]
            node.update_arg(0, pieces[node])
    latest: dict[
        fx.Node, tuple[fx.Node, list[fx.Node]]
    ] = {}  # by first piece: the last step of a run, and all its pieces
    for step in graph.find_nodes(op="call_function", target=functions.normalize):
        (x,) = argument(step, 1, "new")
        own = pieces.get(x, [x])
        before, known = latest.get(own[0], (None, []))
        if before and own[: len(known)] == known:
            before.update_kwarg("goes_on", True)
            with graph.inserting_after(before):
                step.update_arg(0, graph.call_function(operator.getitem, (before, 1)))
            step.update_arg(1, own[len(known) :])
            yield step
        else:
            step.update_arg(1, own)
        latest[own[0]] = step, own
    for node in reversed(pieces):
        if not node.users:
            graph.erase_node(node)


def weighted_merges(graph: fx.Graph) -> Iterator[fx.Node]:
    """The means and the weighted sum of some maps share one backward pass. An add after them joins the sum."""
    means_of = {
        tuple(argument(node, 0, "kinds")): node
        for node in graph.find_nodes(op="call_function", target=composites.means)
    }
    for merge in graph.find_nodes(op="call_function", target=composites.weighted_sum):
        kinds, weights, rank = merge.args
        means = means_of.pop(tuple(kinds), None)
        if not (means and means < merge and rank == 4 and means.args[1] == (1, 2, 3)):
            continue
        with graph.inserting_before(means):
            gathered = graph.call_function(functions.Kinds, (kinds,))
        retarget(means, functions.kind_means, gathered)
        add = next(iter(merge.users)) if len(merge.users) == 1 else None
        others = [x for x in add.all_input_nodes if x is not merge] if add and add.target is operator.add else []
        yield retarget(add if add and others else merge, functions.mix, gathered, weights, *others)
        if others:
            graph.erase_node(merge)


def _guard_padded_pools(graph: fx.Graph) -> None:
    """On channels-last maps they have had wrong gradients (pytorch#188344)."""
    for pool in graph.find_nodes(op="call_function", target=F.avg_pool2d):
        if not is_all(argument(pool, 3, "padding", 0), 0):
            with graph.inserting_before(pool):
                pool.update_arg(0, graph.call_method("contiguous", pool.args[:1]))


REWRITES = {"weighted merge": weighted_merges, "fused batch norm": fused_norms, "dense run": dense_runs}


def plan_for(graph: fx.Graph, inputs: Sequence[Any]) -> Plan:
    """The kernels read raw memory, so with weights of another type or device the graph stays as it is."""
    weights = [x for x in inputs[1:] if isinstance(x, Tensor) and x.is_floating_point()]
    done = Counter[str]()
    if all(
        x.dtype is torch.float32 and x.device == inputs[0].device and (x.ndim > 1 or x.is_contiguous()) for x in weights
    ):
        open_stacks(graph)
        done.update(name for name, rewrite in REWRITES.items() for _ in rewrite(graph))
    if inputs[0].ndim == 4:
        followed_by(graph.find_nodes(op="placeholder")[0], functions.channels_last)
    _guard_padded_pools(graph)
    plan = Plan.node_by_node(graph)
    plan.fused, plan.regions = done, done["weighted merge"] + done["fused batch norm"]
    ours = (node for node in graph.nodes if getattr(node.target, "__module__", None) != functions.__name__)
    plan.opaque.update(
        name_of(node) for node in ours if node.op.startswith("call") and node.target is not operator.getitem
    )
    return plan
