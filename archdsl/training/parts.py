"""The parts of a model that a recipe names: labels, its norms and biases, and its layers in order."""

import re
from collections.abc import Iterable

from torch import nn

from ..diagnostics import error, suggest
from ..ir.recipe import BIASES, NORMS

# A name up to its first numbered part and any bare numbers after that: layer1.0, or encoder.layers.encoder_layer_3.
UNIT = re.compile(r"(?:[^.]+\.)*?(?:\w+_)?\d+\.(?:\d+\.)*")


def is_under(key: str, label: str) -> bool:
    return key == label or key.startswith(f"{label}.")


def require_labels(labels: Iterable[str], model: nn.Module, setting: str, also: Iterable[str] = ()) -> None:
    keys = [key.split(".") for key in model.state_dict()]
    known = dict.fromkeys([*(".".join(key[: end + 1]) for key in keys for end in range(len(key))), *also])
    for label in labels:
        if label not in known:
            hint = suggest(label, known) or suggest(label, (name for name in known if "." not in name))
            raise error(
                "unknown-label", f"{setting} names {label!r}, but no layer with weights is called that", hint=hint
            )


def freeze(model: nn.Module, labels: Iterable[str]) -> None:
    for name, parameter in model.named_parameters():
        if any(is_under(name, label) for label in labels):
            parameter.requires_grad_(False)


def enter_training(model: nn.Module, frozen: Iterable[str]) -> None:
    """Training mode, except that frozen batch norms keep their statistics."""
    model.train()
    for name, module in model.named_modules():
        if hasattr(module, "running_mean") and any(is_under(name, label) for label in frozen):
            module.eval()


def _owner(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _is_in_norm(model: nn.Module, name: str) -> bool:
    # Libraries have norms of their own, with no base class in common. "NormedLinear" is none.
    return any(re.search("Norm(?![a-z])", kind.__name__) for kind in type(_owner(model, name)).__mro__)


def is_matrix(model: nn.Module, name: str) -> bool:
    """Whether a parameter is what a convolution, a linear layer or attention multiplies by."""
    multiplies = isinstance(_owner(model, name), nn.modules.conv._ConvNd | nn.Linear | nn.MultiheadAttention)
    return multiplies and "weight" in name.rpartition(".")[2] and model.get_parameter(name).dim() > 1


def best_match(model: nn.Module, name: str, parts: Iterable[str]) -> str | None:
    """Of the `parts` that hold a parameter: the longest label, or else the biases, or else the norms."""
    parts = list(parts)
    if labels := [label for label in parts if is_under(name, label)]:
        return max(labels, key=len)
    kinds = [part for part in parts if not hasattr(model, part)]  # a label of the same name comes first
    if BIASES in kinds and name.endswith("bias"):
        return BIASES
    return NORMS if NORMS in kinds and _is_in_norm(model, name) else None


def layers_from_end(model: nn.Module) -> dict[str, int]:
    """For each parameter, how many layers come after its own. A layer is a numbered unit, or a run of all else."""
    layers: dict[str, int] = {}
    count, last = 0, None
    for name, _ in model.named_parameters():
        unit = found[0] if (found := UNIT.match(name)) else ""
        # A norm that is in no larger unit goes with the layer before it.
        is_lone_norm = unit in ("", f"{name.rpartition('.')[0]}.") and _is_in_norm(model, name)
        if unit != last and not is_lone_norm:
            count, last = count + 1, unit
        layers[name] = count
    return {name: count - layer for name, layer in layers.items()}
