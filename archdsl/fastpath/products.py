"""The algorithms to compute a convolution or a linear layer, and the choice between them."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.cpu import few_pixels, pointwise, winograd
from ..kernels.cpu.pointwise import Stages
from . import functions, tuning
from .functions import as_maps, channels_last

TORCH, TORCH_FLOAT32, ROWS, FEW_PIXELS = "torch", "torch in float32", "blocks of rows", "few pixels"
Algorithm = str | winograd.Blocking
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


def can_scale(algorithm: Algorithm) -> bool:
    """Whether `infer` takes this algorithm, so that a batch norm can be folded into it."""
    return algorithm == FEW_PIXELS or isinstance(algorithm, winograd.Blocking)


def infer(
    algorithm: Algorithm, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, relu: bool
) -> Tensor:
    if isinstance(algorithm, winograd.Blocking):
        return winograd.forward(as_maps(x), weight, scale, bias, relu, algorithm)
    return few_pixels.forward(as_maps(x), weight, scale, bias, relu)


def convolve(
    algorithm: Algorithm, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, passes: bool = False
) -> tuple[Tensor, Any]:
    """The output and, if it `passes` that on, the input."""
    if algorithm == TORCH:
        y = F.conv2d(x, weight, bias, padding=weight.shape[2] // 2)
        return y.relu_() if relu else y, x
    if not torch.is_grad_enabled():
        if algorithm == ROWS:
            return pointwise.forward([as_maps(x)], None, Stages(relu_after=relu), weight, bias), x
        return infer(algorithm, x, weight, None, bias, relu), x
    if algorithm == ROWS:
        return functions.Pointwise.apply(as_maps(x), weight, bias, relu, passes)
    return functions.Tiled.apply(as_maps(x), weight, bias, relu, algorithm, passes)


def linear(algorithm: Algorithm, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    if algorithm == TORCH_FLOAT32:
        with torch.autocast("cpu", enabled=False):
            return linear(TORCH, x.float(), weight, bias, relu)
    if algorithm == TORCH:
        y = F.linear(x, weight, bias)
        return y.relu_() if relu else y
    y, _ = convolve(algorithm, x.reshape(*x.shape, 1, 1), weight.view(*weight.shape, 1, 1), bias, relu)
    return y.flatten(1)


def way_to_convolve(x: Tensor, outputs: int, side: int) -> Algorithm:
    return _best((trial_images(x), *x.shape[1:]), (outputs, x.shape[1], side, side), Mode.of(x)) if x.is_cpu else TORCH


def way_for_linear(x: Tensor, outputs: int) -> Algorithm:
    rows, inputs = x.shape
    return (
        _best((min(tuning.power_of_two(rows), TRIAL_ROWS), inputs), (outputs, inputs), Mode.of(x))
        if x.is_cpu
        else TORCH
    )


@cache
def _best(shape: tuple[int, ...], weights: tuple[int, ...], mode: Mode) -> Algorithm:
    is_linear = len(shape) == 2
    (images, inputs, height, width), (outputs, _, side) = (*shape, 1, 1)[:4], (*weights, 1)[:3]
    algorithms: dict[str, Algorithm] = {}
    if not is_linear and side == 1 and inputs * outputs <= winograd.RESIDENT_WEIGHTS:
        algorithms[ROWS] = ROWS
    if not is_linear or inputs * outputs > LEAST_WEIGHTS:
        if not mode.trains and images * height * width <= few_pixels.MOST_PIXELS:
            algorithms[FEW_PIXELS] = FEW_PIXELS
        algorithms |= winograd.blockings(images, height, width, inputs, outputs, side)
    if is_linear and mode.precision != "float32":
        algorithms[TORCH_FLOAT32] = TORCH_FLOAT32
    algorithms[TORCH] = TORCH

    def trials() -> tuning.Trials:
        x, weight = (
            sample(*shape, needs_gradient=mode.needs_input_gradient),
            sample(*weights, needs_gradient=mode.trains),
        )

        def run(algorithm: Algorithm) -> Tensor:
            # With the conversion that the next kernel would need.
            return (
                linear(algorithm, x, weight, None, True)
                if is_linear
                else as_maps(convolve(algorithm, x, weight, None, True)[0])
            )

        return {
            name: tuning.with_backward(partial(run, algorithm), [x, weight]) for name, algorithm in algorithms.items()
        }

    return algorithms[tuning.choose(f"weights {weights} on {shape}, {mode[:3]}", CPU, trials)]
