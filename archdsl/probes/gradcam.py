"""Grad-CAM (Selvaraju and others, 2017): where in an image a score comes from."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ir import MAIN, Network, Step, layers_of, unused_layers
from .features import tapped

MAPS = "maps"


def last_maps(network: Network) -> Step | None:
    """The last layer on the way to the output that has more than one position. A gate's layers have just one."""
    unused = {layer.output for layer in unused_layers(network, [network.body.output])}
    shapes = ((layer, network.shapes[layer.output]) for layer in layers_of(network.body) if layer.output not in unused)
    found = [layer for layer, shape in shapes if shape.roles in ("css", "ssc") and max(shape.size) > 1]
    return found[-1] if found else None


class GradCam:
    def __init__(self, model: nn.Module, network: Network, layer: Step) -> None:
        self.model = tapped(model, network, {MAIN: network.body, MAPS: layer}).eval()
        self.channel_axis = 1 + network.shapes[layer.output].roles.index("c")

    @torch.enable_grad()
    def __call__(self, x: Tensor, score: Callable[[Any], Tensor]) -> Tensor:
        """For a batch of one image, a map of its size from 0 to 1. `score` picks one number from the outputs."""
        outputs = self.model(x.detach().requires_grad_())
        (gradient,) = torch.autograd.grad(score(outputs), outputs[MAPS])
        maps, gradient = (tensor.detach().movedim(self.channel_axis, 1) for tensor in (outputs[MAPS], gradient))
        heat = (gradient.mean((2, 3), keepdim=True) * maps).sum(1, keepdim=True).relu()
        heat = F.interpolate(heat, x.shape[2:], mode="bilinear")[0, 0]
        return heat / heat.max().clamp(min=1e-30)
