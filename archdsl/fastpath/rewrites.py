"""The speed rewrites. Each matches structure, replaces it by a call into `fused`, and yields once for each match."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count

from ..kernels.cpu import small
from .graph import Graph, Node

Matches = Iterator[Node]
# The winner of a pooling window is stored in a byte.
LARGEST_POOL = 16
SMALL_LAYER = 600  # weights


def _is_plain_conv(node: Node | None, side: int) -> bool:
    """A dense square 2-d convolution of stride 1 that keeps the size."""
    window = (side, 1, side // 2, side // 2)
    return (
        node is not None
        and node.op.padding_mode == "zeros"
        and node.op.kernel == (side, side)
        and node.op.windows == (window, window)
        and node.op.groups == 1
    )


def _is_square(node: Node) -> bool:
    return node.op.rank == 2 and node.op.windows[0] == node.op.windows[1] and not node.op.ceil_mode


def _last(*nodes: Node | None) -> Node:
    return next(node for node in reversed(nodes) if node)


def drop_identities(graph: Graph) -> Matches:
    for node in graph.nodes("identity"):
        for reader in list(graph.readers[node.output]):
            graph.rewire(reader, tuple(node.inputs[0] if t == node.output else t for t in reader.inputs))
        graph.results = {key: node.inputs[0] if t == node.output else t for key, t in graph.results.items()}
        graph.replace([node])
    return iter(())


def weighted_merge(graph: Graph) -> Matches:
    """A stack that feeds only its means and a weighted sum is never made. An add after it joins the same pass."""
    for stack in graph.nodes("stack"):
        readers = graph.readers[stack.output]
        merge = next((r for r in readers if r.kind == "weighted_sum" and r.inputs[0] == stack.output), None)
        mean = next((r for r in readers if r.kind == "mean" and r.op.shape.dims == (len(stack.inputs),)), None)
        if not (merge and mean and stack.op.axis == 0 and mean.op.axes == [1, 2, 3] and graph.is_image(merge.output)):
            continue
        if not graph.is_private(stack.output, mean, merge) or mean.output > merge.output:
            continue
        add = graph.follower(merge, "add")
        others = [tensor for tensor in add.inputs if tensor != merge.output] if add else []
        if len(others) != 1 or graph.shapes[others[0]] != graph.shapes[merge.output]:
            add, others = None, []
        graph.replace([stack], Node("gather_kinds", stack.inputs, stack.output))
        graph.replace([mean], Node("kind_means", (stack.output,), mean.output))
        fused = Node("mix", (*merge.inputs, *others), _last(merge, add).output)
        graph.replace([add, merge], fused)
        yield fused


def norm_act(graph: Graph) -> Matches:
    """Batch norm, ReLU, a 1x1 convolution and a mean pool, as far as they follow each other, in one pass."""
    for norm in graph.nodes("batchnorm"):
        if not graph.is_image(norm.output):
            continue
        relu = graph.follower(norm, "relu")
        conv = graph.follower(relu or norm, "conv")
        conv = conv if _is_plain_conv(conv, 1) else None
        pool = graph.follower(conv or relu or norm, "avgpool")
        if pool and not (_is_square(pool) and pool.op.windows[0] == (pool.op.kernel[0], pool.op.kernel[0], 0, 0)):
            pool = None
        # Both are linear, so pooling can come first, and the convolution then sees fewer positions.
        options = {
            "norm": norm.layer,
            "relu": bool(relu),
            "pool": pool and pool.op.kernel[0],
            "conv": conv and conv.layer,
        }
        fused = Node("norm_act", norm.inputs, _last(norm, relu, conv, pool).output, options=options)
        graph.replace([norm, relu, conv, pool], fused)
        yield fused


def dense_run(graph: Graph) -> Matches:
    """Batch norms over a growing concatenation read its pieces where they lie, and share their statistics."""

    def is_join(node: Node | None) -> bool:
        return node is not None and node.kind == "concat" and node.op.axis == 0 and graph.is_image(node.output)

    pieces: dict[int, tuple[int, ...]] = {}
    for node in graph.nodes("concat"):
        if is_join(node):
            pieces[node.output] = tuple(piece for tensor in node.inputs for piece in pieces.get(tensor, (tensor,)))
            graph.rewire(node, pieces[node.output])
    numbers = count()
    latest: dict[int, tuple[Node, tuple[int, ...]]] = {}  # by first piece: the last step of a run, and all its pieces
    for node in graph.nodes("norm_act"):
        own = pieces.get(node.inputs[0], node.inputs)
        before, known = latest.get(own[0], (None, ()))
        if before and own[: len(known)] == known:
            if "run" not in before.options:
                before.options["run"] = next(numbers)
                yield before
            before.options["goes_on"] = True
            node.options["run"] = before.options["run"]
            graph.rewire(node, own[len(known) :])
            yield node
        else:
            graph.rewire(node, own)
        latest[own[0]] = node, own
    for node in reversed(list(graph.nodes("concat"))):
        if is_join(node) and graph.is_private(node.output):
            graph.replace([node])


def convolution(graph: Graph) -> Matches:
    """Winograd tiles, live taps or a blocked product, with the ReLU inside and, in eval mode, the batch norm too."""
    for conv in graph.nodes("conv"):
        if not (_is_plain_conv(conv, 3) or _is_plain_conv(conv, 1)):
            continue
        relu, norm = graph.follower(conv, "relu"), graph.follower(conv, "norm_act")
        if norm and (len(norm.inputs) > 1 or norm.options["conv"] or norm.options["pool"] or "run" in norm.options):
            norm = None
        options = {"relu": bool(relu), **(norm.options if norm else {}), "conv": conv.layer}
        fused = Node("convolve", conv.inputs, _last(conv, relu, norm).output, options=options)
        graph.replace([conv, relu, norm], fused)
        yield fused


def small_chain(graph: Graph) -> Matches:
    """Tiny layers in a row, such as those that compute a block's gates, as one call."""

    def kind_of(node: Node) -> int | None:
        if not (node.layer and node.op.shape.rank == 1 and node.op.parameters <= SMALL_LAYER >= node.op.shape.dims[0]):
            return None
        if node.kind == "normalize":
            return {1: small.NORMALIZE_1, 2: small.NORMALIZE_2}.get(node.op.p)
        return {"linear": small.LINEAR, "relu": small.RELU, "sigmoid": small.SIGMOID, "softmax": small.SOFTMAX}.get(
            node.kind
        )

    for first in graph.nodes():
        chain: list[Node] = []
        node = first if first.kind in ("linear", "normalize") else None
        # A chain has one eps, so only its first stage may be a normalize.
        while node and kind_of(node) is not None and not (chain and node.kind == "normalize"):
            chain.append(node)
            node = graph.follower(node)
        layers = [node.layer for node in chain if node.kind == "linear"]
        if len(chain) > 2 and layers:
            options = {"kinds": tuple(map(kind_of, chain)), "layers": layers, "eps": getattr(first.op, "eps", None)}
            fused = Node("small_chain", first.inputs, chain[-1].output, options=options)
            graph.replace(chain, fused)
            yield fused


def linear(graph: Graph) -> Matches:
    for layer in graph.nodes("linear"):
        if layer.op.shape.rank == 1:
            relu = graph.follower(layer, "relu")
            fused = Node(
                "linear", layer.inputs, _last(layer, relu).output, options={"layer": layer.layer, "relu": bool(relu)}
            )
            graph.replace([layer, relu], fused)
            yield fused


def max_pool(graph: Graph) -> Matches:
    for pool in graph.nodes("maxpool"):
        if _is_square(pool) and pool.op.kernel[0] < LARGEST_POOL:
            fused = Node("max_pool", pool.inputs, pool.output, options={"window": tuple(pool.op.windows[0])})
            graph.replace([pool], fused)
            yield fused


REWRITES: dict[str, Callable[[Graph], Matches]] = {
    "drop identities": drop_identities,
    "weighted merge": weighted_merge,
    "fused batch norm": norm_act,
    "dense run": dense_run,
    "fast convolution": convolution,
    "small chain": small_chain,
    "blocked linear": linear,
    "indexed max pool": max_pool,
}


def rewrite(graph: Graph) -> Counter[str]:
    """Apply every rewrite, and count the matches of each."""
    return Counter(name for name, apply in REWRITES.items() for _ in apply(graph))
