"""Setting a convolution's filters so that it whitens the patches of the training images."""

from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..diagnostics import error

PIXELS = 5_000_000  # of the training images that the patches come from
EPS = 5e-4  # keeps directions that hold only noise from being blown up


def whitening_layer(model: nn.Module, label: str) -> nn.Conv2d:
    layer = dict(model.named_modules()).get(label)
    if not (isinstance(layer, nn.Conv2d) and layer.groups == 1):
        raise error("recipe", f"whiten names {label!r}, which is not one 2-d convolution without groups")
    if layer.out_channels > 2 * (values := prod(layer.weight.shape[1:])):
        message = f"{label} reads patches of {values} values, so whitening fills at most {2 * values} filters"
        raise error("recipe", f"{message}, and it has {layer.out_channels}")
    return layer


class _Reached(Exception):
    """The rest of the network need not run."""


@torch.no_grad()
def _input_of(layer: nn.Module, model: nn.Module, images: Tensor) -> Tensor:
    def stop(_: nn.Module, inputs: tuple[Tensor]) -> None:
        raise _Reached(inputs[0])

    modes = {module: module.training for module in model.modules()}
    try:
        with layer.register_forward_pre_hook(stop):
            model.eval()(images)
    except _Reached as reached:
        return reached.args[0]
    finally:
        for module, mode in modes.items():
            module.training = mode
    raise error("recipe", "whiten names a convolution that the images never reach")


@torch.no_grad()
def whiten(model: nn.Module, label: str, images: Tensor) -> None:
    """The filters become the patches' principal axes, scaled to unit size: the largest first, then their negatives."""
    layer = whitening_layer(model, label)
    patches = F.unfold(_input_of(layer, model, images), layer.kernel_size, layer.dilation, stride=layer.stride)
    moments = (patches @ patches.mT).cpu().double().mean(0) / patches.shape[2]
    variances, axes = torch.linalg.eigh(moments)
    filters = (axes / (variances.clamp(min=0) + EPS).sqrt()).T.flip(0)
    layer.weight.copy_(torch.cat([filters, -filters])[: layer.out_channels].unflatten(1, layer.weight.shape[1:]))
    if layer.bias is not None:
        layer.bias.zero_()
