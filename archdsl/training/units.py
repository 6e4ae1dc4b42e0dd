"""Moving a regression's standardisation into a network's last layer, and out of it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..data.augment import Batch
from ..ir import MAIN
from ..runs.record import Outputs
from ..tasks.endings import named_outputs
from ..tasks.regression import InOwnUnits


@torch.no_grad()
def rescale(head: nn.Module, scale: Tensor, shift: Tensor) -> None:
    """Make the layer give `scale * y + shift` where it gave y."""
    weight, bias = head.get_parameter("weight"), head.get_parameter("bias")
    weight.mul_(scale.to(weight).view(-1, *[1] * (weight.dim() - 1)))
    bias.copy_(bias.cpu().double() * scale + shift)


def _has_rows(layer: nn.Module, count: int) -> bool:
    own = dict(layer.named_parameters(recurse=False))
    return all(name in own and own[name].shape[:1] == (count,) for name in ("weight", "bias"))


@torch.no_grad()
def head_of(model: nn.Module, shape: Sequence[int], count: int) -> nn.Module | None:
    """The layer through which `rescale` reaches the `count` outputs of a model in eval mode. It is found by trying."""
    x = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    x = x.to(next(model.parameters()).device)

    def values() -> Tensor:
        return named_outputs(model(x.clone()))[MAIN].flatten().cpu()

    # Negative, so that no activation lets it through. Powers of two add no rounding.
    scale, shift = -(2.0 ** (1 + torch.arange(count) % 4)), -1.0 - torch.arange(count)
    expected = values() * scale + shift
    for layer in reversed([layer for layer in model.modules() if _has_rows(layer, count)]):
        before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
        rescale(layer, scale, shift)
        found = values()
        layer.load_state_dict(before)
        if (found - expected).norm() <= 1e-5 * expected.norm():
            return layer
    return None


def _are_standardised(outputs: Outputs) -> bool:
    return any(outputs.mean) or any(std != 1 for std in outputs.std)


def _std_and_mean(outputs: Outputs) -> tuple[Tensor, Tensor]:
    return torch.tensor(outputs.std, dtype=torch.float64), torch.tensor(outputs.mean, dtype=torch.float64)


@torch.no_grad()
def from_own_units(model: nn.Module, batch: Batch, outputs: Outputs) -> None:
    """Standardise the outputs of a model in eval mode, if on this batch they prove to be in the data's units."""
    if not _are_standardised(outputs):
        return
    (x,), (std, mean) = batch.inputs, _std_and_mean(outputs)
    labels = batch.labels.cpu().double()
    values = named_outputs(model(x))[MAIN].cpu().double().reshape(labels.shape)
    is_in_units = torch.dist((values - mean) / std, labels) < torch.dist(values, labels)
    if is_in_units and (head := head_of(model, x.shape[1:], len(std))) is not None:
        rescale(head, 1 / std, -mean / std)


def to_own_units(model: nn.Module, shape: Sequence[int], outputs: Outputs) -> None:
    """In the weights if they can hold it, as a hook is lost with a `state_dict` and keeps `optimize` away."""
    if not _are_standardised(outputs):
        return
    if (head := head_of(model, shape, len(outputs.std))) is not None:
        rescale(head, *_std_and_mean(outputs))
    else:
        model.register_forward_hook(InOwnUnits(outputs))
