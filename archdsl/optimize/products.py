"""The ways to compute a convolution or a linear layer, and the choice between them."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import functions, tuning
from .cpu import few_pixels, pointwise, tiled
from .cpu.pointwise import Stages
from .functions import as_maps, channels_last

TORCH, TORCH_FLOAT32, ROWS, FEW_PIXELS = "torch", "torch in float32", "blocks of rows", "few pixels"
Way = str | tiled.Blocking
# Trials run on at most this many positions, or rows of a linear layer. Beyond it the ranking doesn't change.
TRIAL_POSITIONS, TRIAL_ROWS = 32_768, 512
# A smaller linear layer is over before a kernel of ours has started.
LEAST_WEIGHTS = 4096
CPU = torch.device("cpu")


class Mode(NamedTuple):
    """What a choice depends on, beside sizes."""

    trains: bool
    needs_input_gradient: bool
    precision: str
    threads: int

    @classmethod
    def of(cls, x: Tensor) -> "Mode":
        trains = torch.is_grad_enabled()
        return cls(trains, trains and x.requires_grad, tuning.precision(CPU), torch.get_num_threads())


def sample(*shape: int, needs_gradient: bool) -> Tensor:
    values = torch.randn(shape, device=CPU)
    return (channels_last(values) if len(shape) == 4 else values).requires_grad_(needs_gradient)


def trial_images(x: Tensor) -> int:
    images, _, height, width = x.shape
    return min(tuning.power_of_two(images), max(1, TRIAL_POSITIONS // (height * width)))


def can_scale(way: Way) -> bool:
    """Whether `infer` takes this way, so that a batch norm can be folded into it."""
    return way == FEW_PIXELS or isinstance(way, tiled.Blocking)


def infer(way: Way, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, relu: bool) -> Tensor:
    if isinstance(way, tiled.Blocking):
        return tiled.forward(as_maps(x), weight, scale, bias, relu, way)
    return few_pixels.forward(as_maps(x), weight, scale, bias, relu)


def convolve(
    way: Way, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, passes: bool = False
) -> tuple[Tensor, Any]:
    """The output and, if it `passes` that on, the input."""
    if way == TORCH:
        y = F.conv2d(x, weight, bias, padding=weight.shape[2] // 2)
        return y.relu_() if relu else y, x
    if not torch.is_grad_enabled():
        if way == ROWS:
            return pointwise.forward([as_maps(x)], None, Stages(relu_after=relu), weight, bias), x
        return infer(way, x, weight, None, bias, relu), x
    if way == ROWS:
        return functions.Pointwise.apply(as_maps(x), weight, bias, relu, passes)
    return functions.Tiled.apply(as_maps(x), weight, bias, relu, way, passes)


def linear(way: Way, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    if way == TORCH_FLOAT32:
        with torch.autocast("cpu", enabled=False):
            return linear(TORCH, x.float(), weight, bias, relu)
    if way == TORCH:
        y = F.linear(x, weight, bias)
        return y.relu_() if relu else y
    y, _ = convolve(way, x.reshape(*x.shape, 1, 1), weight.view(*weight.shape, 1, 1), bias, relu)
    return y.flatten(1)


def way_to_convolve(x: Tensor, outputs: int, side: int) -> Way:
    return _best((trial_images(x), *x.shape[1:]), (outputs, x.shape[1], side, side), Mode.of(x)) if x.is_cpu else TORCH


def way_for_linear(x: Tensor, outputs: int) -> Way:
    rows, inputs = x.shape
    return (
        _best((min(tuning.power_of_two(rows), TRIAL_ROWS), inputs), (outputs, inputs), Mode.of(x))
        if x.is_cpu
        else TORCH
    )


@cache
def _best(shape: tuple[int, ...], weights: tuple[int, ...], mode: Mode) -> Way:
    is_linear = len(shape) == 2
    (images, inputs, height, width), (outputs, _, side) = (*shape, 1, 1)[:4], (*weights, 1)[:3]
    ways: dict[str, Way] = {}
    if not is_linear and side == 1 and inputs * outputs <= tiled.RESIDENT_WEIGHTS:
        ways[ROWS] = ROWS
    if not is_linear or inputs * outputs > LEAST_WEIGHTS:
        if not mode.trains and images * height * width <= few_pixels.MOST_PIXELS:
            ways[FEW_PIXELS] = FEW_PIXELS
        ways |= tiled.blockings(images, height, width, inputs, outputs, side)
    if is_linear and mode.precision != "float32":
        ways[TORCH_FLOAT32] = TORCH_FLOAT32
    ways[TORCH] = TORCH

    def trials() -> tuning.Trials:
        x, weight = (
            sample(*shape, needs_gradient=mode.needs_input_gradient),
            sample(*weights, needs_gradient=mode.trains),
        )

        def run(way: Way) -> Tensor:
            # With the conversion that the next kernel would need.
            return linear(way, x, weight, None, True) if is_linear else as_maps(convolve(way, x, weight, None, True)[0])

        return {name: tuning.with_backward(partial(run, way), [x, weight]) for name, way in ways.items()}

    return ways[tuning.choose(f"weights {weights} on {shape}, {mode[:3]}", CPU, trials)]
