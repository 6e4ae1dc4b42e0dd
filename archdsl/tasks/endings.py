"""What a network's outputs end in, so that probabilities are never taken for scores."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..diagnostics import error
from ..ir import MAIN

SOFTMAX, LOG_SOFTMAX, SIGMOID, BOUNDED = "softmax", "log_softmax", "sigmoid", "bounded"
UNSCALABLE = "unscalable"  # a plain module with no last layer that could undo a regression's standardisation
# By the names of autograd's nodes. These leave a value within the range of those that it came from.
_PASSING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Clone", "Alias", "Permute", "Upsample", "Mean")
_BOUNDED = ("Relu", "Tanh", "Hardtanh", "Hardsigmoid", "Softplus", "Exp", "Abs", "Clamp")


def named_outputs(outputs: Any) -> Mapping[str, Tensor]:
    """By key, with the main one as MAIN. Other people's modules give a tuple, or call it `logits` or `out`."""
    if isinstance(outputs, Mapping):
        main = next((outputs[key] for key in (MAIN, "logits", "out") if key in outputs), None)
        named = {**outputs, MAIN: main}
    else:
        named = {MAIN: outputs[0] if isinstance(outputs, tuple | list) else outputs}
    if not isinstance(named[MAIN], Tensor):
        raise error("task", "the module's output holds no tensor of scores", hint="give a loss of your own, as loss=")
    return named


def _ending(y: Tensor) -> str | None:
    # Found by value, so that an average of several softmaxes counts too.
    if y.dim() > 1 and y.shape[1] > 1:
        if (y >= 0).all() and ((y.sum(1) - 1).abs() < 1e-4).all():
            return SOFTMAX
        if (y.logsumexp(1).abs() < 1e-4).all():
            return LOG_SOFTMAX
    node = y.grad_fn
    while node and node.name().startswith(_PASSING):
        node = node.next_functions[0][0]
    name = node.name().partition("Backward")[0] if node else ""
    return SIGMOID if name == "Sigmoid" else BOUNDED if name in _BOUNDED else None


@torch.enable_grad()
def probe(model: nn.Module, shape: tuple[int, ...], device: torch.device) -> tuple[dict[str, str], tuple[int, ...]]:
    """The endings of the outputs that have one, and the main output's shape. The model is left as it was."""
    x = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        outputs = named_outputs(model(x.clone()))
    found = {key: ending for key, y in outputs.items() if isinstance(y, Tensor) and (ending := _ending(y))}
    with torch.no_grad():
        for buffer, before in buffers:
            buffer.copy_(before)
    return found, tuple(outputs[MAIN].shape[1:])


def as_scores(y: Tensor, ending: str | None) -> Tensor:
    """The values that the last softmax or sigmoid was given, up to a constant."""
    y = y.float()
    if ending == SOFTMAX:
        return y.clamp(min=1e-37).log()
    if ending == SIGMOID:
        return y.clamp(min=1e-37).log() - (1 - y).clamp(min=1e-37).log()
    return y
