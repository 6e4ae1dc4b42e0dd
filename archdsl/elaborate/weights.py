"""What only the whole network tells about weights: which are the same for every sample, and which have two names."""

from ..diagnostics import error
from ..ir import Layer, Network, layers_of
from ..ops import OPS, MergeOp, op_of

TENSORS = ("weight", "bias", "running_mean", "running_var")


def _first_shared(layer: Layer) -> int | None:
    kind = OPS[layer.op]
    return kind.first_shared if issubclass(kind, MergeOp) else None


def share_weights(network: Network) -> None:
    """Let computed weights and attention biases be computed once for a batch, where nothing else reads them."""
    layers = list(layers_of(network.body))
    if all(_first_shared(layer) is None for layer in layers):
        return
    # Fixed tensors that meet must have the same batch size, so they are decided together.
    parents: dict[int, int] = {}

    def family(tensor: int) -> int:
        while parents[tensor] != tensor:
            parents[tensor] = parents[parents[tensor]]
            tensor = parents[tensor]
        return tensor

    shared: set[int] = set()
    per_sample = set(network.outputs.values())
    first_uses: dict[tuple[str, ...], int] = {}
    for layer in layers:
        kind, first = OPS[layer.op], _first_shared(layer)
        if not kind.reads_input or (kind.family != "noise" and all(x in parents for x in layer.operands)):
            parents[layer.output] = layer.output
            for x in (*layer.inputs, first_uses.setdefault(layer.path, layer.output)):
                if x in parents:
                    parents[family(x)] = family(layer.output)
            continue
        weights = layer.inputs[first:] if first else ()
        if getattr(kind, "needs_fixed_weights", False) and not all(x in parents for x in weights):
            message = f"the weights of {layer.op} depend on the input, or are random"
            raise error("merge", message, layer.span, "start their branch with param or constant, or use einsum")
        shared.update(weights)
        per_sample.update(layer.operands[:first])
    chosen = {family(x) for x in shared if x in parents} - {family(x) for x in per_sample if x in parents}
    for layer in layers:
        if not OPS[layer.op].reads_input and family(layer.output) in chosen and hasattr(OPS[layer.op], "once"):
            layer.arguments["once"] = True


def check_aliases(network: Network) -> None:
    layers = list(layers_of(network.body))
    if all(layer.op != "alias" for layer in layers):
        return
    owners = {layer.name for layer in layers if (op := op_of(layer, network)).parameters or op.buffers}
    holders = {name[:end] for name in owners for end, letter in enumerate(f"{name}.") if letter == "."}
    earlier: set[str] = set()
    for layer in layers:
        earlier.update(".".join(layer.path[:end]) for end in range(1, len(layer.path) + 1))
        if layer.op == "alias":
            name, of = (".".join((*layer.path[:-1], layer.arguments[key])) for key in ("name", "of"))
            owner, _, tensor = of.rpartition(".")
            if not (of in earlier and of in holders) and not (
                owner in earlier and owner in owners and tensor in TENSORS
            ):
                raise error("alias", f"no earlier step holds weights under {of!r}", layer.span)
            if name in holders or name.rpartition(".")[0] in owners:
                raise error("alias", f"{name!r} has weights of its own", layer.span)
