"""What the rewritten `forward` calls. Each function reads the plain modules' own weights, every time.

With `passes`, a function returns its input as well: see `source.PASS_INPUT_ON`.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import Window
from . import functions, tuning
from .cpu import pointwise, pooling, small, statistics, tiled
from .cpu.pointwise import Stages
from .functions import DenseRun, Kinds, channels_last, kernels_for

__all__ = ["DenseRun", "convolve", "gather_kinds", "kind_means", "linear", "max_pool", "mix", "norm_act", "small_chain"]

TORCH, TORCH_FLOAT32, ROWS, FUSED, APART = "torch", "torch in float32", "blocks of rows", "fused", "apart"
# Trials run on at most this many positions. Beyond it the ranking doesn't change.
TRIAL_POSITIONS = 32_768
SMALL_STAGES: dict[int, Callable[[Tensor, float], Tensor]] = {
    small.RELU: lambda x, eps: x.relu(),
    small.SIGMOID: lambda x, eps: x.sigmoid(),
    small.SOFTMAX: lambda x, eps: x.softmax(1),
    small.NORMALIZE_1: lambda x, eps: F.normalize(x, 1, eps=eps),
    small.NORMALIZE_2: lambda x, eps: F.normalize(x, 2, eps=eps),
}
Way = str | tiled.Blocking


def _maps(x: Tensor) -> Tensor:
    """`x` as the kernels take it. The CPU's compute in float32 even under autocast."""
    return channels_last(x.float() if x.dtype is not torch.float32 and x.is_cpu else x)


def _checked(tensor: Tensor | None, count: int, like: Tensor) -> Any:
    """Kernels read raw memory, so a weight of the wrong size or kind must never reach one."""
    if tensor is None:
        return None
    if tensor.dtype is not torch.float32 or tensor.numel() != count or tensor.is_cpu is not like.is_cpu:
        found = f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        raise RuntimeError(f"expected {count} float32 weights on {like.device}, but the module holds {found}")
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor.contiguous()


def _weights(layer: nn.Module, outputs: int, inputs: int, x: Tensor) -> tuple[Tensor, Tensor | None]:
    own = layer._parameters
    return _checked(own["weight"], outputs * inputs, x), _checked(own["bias"], outputs, x)


def _norm_weights(norm: nn.BatchNorm2d, channels: int, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    for name in ("running_mean", "running_var"):
        buffer = norm._buffers[name]
        if buffer is None or _checked(buffer, channels, x) is not buffer or channels != norm.num_features:
            raise RuntimeError(f"the batch norm's {name} must be {channels} contiguous values")
    return _weights(norm, channels, 1, x)


def _sample(images: int, channels: int, height: int, width: int, needs_gradient: bool) -> Tensor:
    return channels_last(torch.randn(images, channels, height, width, device="cpu")).requires_grad_(needs_gradient)


def _trial_images(x: Tensor) -> int:
    images, _, height, width = x.shape
    return min(tuning.power_of_two(images), max(1, TRIAL_POSITIONS // (height * width)))


def _mode(x: Tensor) -> tuple[bool, bool, str, int]:
    trains = torch.is_grad_enabled()
    return trains, trains and x.requires_grad, tuning.precision(x.device), torch.get_num_threads()


def _multiply(way: Way, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, passes: bool) -> tuple[Tensor, Any]:
    if isinstance(way, tiled.Blocking):
        if torch.is_grad_enabled():
            return functions.Tiled.apply(_maps(x), weight, bias, relu, way, passes)
        return tiled.forward(_maps(x), weight, None, bias, relu, way), x
    if way == ROWS:
        if torch.is_grad_enabled():
            return functions.Pointwise.apply(_maps(x), weight, bias, relu, passes)
        return pointwise.forward([_maps(x)], None, Stages(relu_after=relu), weight, bias), x
    y = F.conv2d(x, weight, bias, padding=weight.shape[2] // 2)
    return y.relu_() if relu else y, x


@cache
def _best_way(images: int, inputs: int, height: int, width: int, outputs: int, side: int, mode: tuple[Any, ...]) -> Way:
    ways: dict[str, Way] = {ROWS: ROWS} if side == 1 and inputs * outputs <= tiled.RESIDENT_WEIGHTS else {}
    ways |= {**tiled.blockings(images, height, width, inputs, outputs, side), TORCH: TORCH}

    def trials() -> tuning.Trials:
        x, weight = _sample(images, inputs, height, width, mode[1]), _sample(outputs, inputs, side, side, mode[0])

        def run(way: Way) -> Tensor:
            return _maps(_multiply(way, x, weight, None, True, False)[0])

        return {name: tuning.with_backward(partial(run, way), [x, weight]) for name, way in ways.items()}

    key = f"conv {side}x{side} {inputs} to {outputs} on {images}x{height}x{width}, {mode[:3]}"
    return ways[tuning.choose(key, torch.device("cpu"), trials)]


def convolve(
    x: Tensor, conv: nn.Conv2d, relu: bool = False, norm: nn.BatchNorm2d | None = None, passes: bool = False
) -> Any:
    outputs, side = conv.out_channels, conv.kernel_size[0]
    weight, bias = _weights(conv, outputs, x.shape[1] * side * side, x)
    way = _best_way(_trial_images(x), *x.shape[1:], outputs, side, _mode(x)) if x.is_cpu else TORCH
    if norm and isinstance(way, tiled.Blocking) and not (norm.training or torch.is_grad_enabled()):
        _norm_weights(norm, outputs, x)
        y = tiled.forward(_maps(x), weight, *statistics.folded(norm, bias), relu, way)
    else:
        y, x = _multiply(way, x, weight, bias, relu and not norm, passes)
        y = norm_act(y, norm=norm, relu=relu) if norm else y
    return (y, x) if passes else y


def _linear(way: Way, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    if isinstance(way, tiled.Blocking):
        return _multiply(way, x.reshape(*x.shape, 1, 1), weight.view(*weight.shape, 1, 1), bias, relu, False)[
            0
        ].flatten(1)
    if way == TORCH_FLOAT32:
        with torch.autocast("cpu", enabled=False):
            return _linear(TORCH, x.float(), weight, bias, relu)
    y = F.linear(x, weight, bias)
    return y.relu_() if relu else y


@cache
def _best_linear(rows: int, inputs: int, outputs: int, mode: tuple[Any, ...]) -> Way:
    ways: dict[str, Way] = {TORCH: TORCH} if mode[2] == "float32" else {TORCH_FLOAT32: TORCH_FLOAT32, TORCH: TORCH}
    if inputs * outputs > 4096:
        ways |= tiled.blockings(rows, 1, 1, inputs, outputs, 1)

    def trials() -> tuning.Trials:
        x = torch.randn(rows, inputs, device="cpu", requires_grad=mode[1])
        weight = torch.ones(outputs, inputs, device="cpu", requires_grad=mode[0])
        return {
            name: tuning.with_backward(partial(_linear, way, x, weight, None, True), [x, weight])
            for name, way in ways.items()
        }

    return ways[tuning.choose(f"linear {inputs} to {outputs} on {rows}, {mode[:3]}", torch.device("cpu"), trials)]


def linear(x: Tensor, layer: nn.Linear, relu: bool = False) -> Tensor:
    rows, inputs = x.shape
    way = _best_linear(min(tuning.power_of_two(rows), 512), inputs, layer.out_features, _mode(x)) if x.is_cpu else TORCH
    return _linear(way, x, *_weights(layer, layer.out_features, inputs, x), relu)


def small_chain(x: Tensor, kinds: tuple[int, ...], layers: tuple[nn.Linear, ...], eps: float = 0.0) -> Tensor:
    """Stages of the `kinds` in `cpu.small`. `layers` are the linear ones."""
    if not x.is_cpu:
        linears = iter(layers)
        for kind in kinds:
            x = next(linears)(x) if kind == small.LINEAR else SMALL_STAGES[kind](x, eps)
        return x
    weights: list[Tensor | None] = []
    width = x.shape[1]
    for layer in layers:
        weights += _weights(layer, layer.out_features, width, x)
        width = layer.out_features
    if torch.is_grad_enabled():
        return functions.Small.apply(kinds, eps, x.float().contiguous(), *weights)
    return small.forward(x.float().contiguous(), kinds, eps, weights)[0]


def max_pool(x: Tensor, window: tuple[int, int, int, int], passes: bool = False) -> Any:
    extent, stride, before, after = window
    if not x.is_cpu:
        padded = x if before == after else F.pad(x, (before, after) * 2, value=-torch.inf)
        y = F.max_pool2d(padded, extent, stride, before if before == after else 0)
    elif torch.is_grad_enabled():
        y, x = functions.MaxPool.apply(_maps(x), Window(*window), passes)
    else:
        y = pooling.forward(_maps(x), Window(*window), remembers=False)[0]
    return (y, x) if passes else y


def _project(
    run: DenseRun,
    new: list[Tensor],
    norm: nn.BatchNorm2d,
    stages: Stages,
    conv: nn.Conv2d | None,
    goes_on: bool,
    passes: bool,
) -> Any:
    first, channels = run.pieces[0], sum(piece.shape[1] for piece in run.pieces)
    affine = _norm_weights(norm, channels, first)
    weights = _weights(conv, conv.out_channels, channels, first) if conv else (None, None)
    if not torch.is_grad_enabled():
        return kernels_for(first).project(run.pieces, run.table(norm, *affine), stages, *weights), new[
            0
        ] if passes else None
    y, x, run.token = functions.Normalize.apply(
        (run, norm, stages, goes_on, passes), run.token, *affine, *weights, *new
    )
    return y, x


@cache
def _best_projection(images: int, inputs: int, height: int, width: int, outputs: int, mode: tuple[Any, ...]) -> str:
    def trials() -> tuning.Trials:
        x = _sample(images, inputs, height, width, mode[0])
        norm, conv = nn.BatchNorm2d(inputs, device="cpu").eval(), nn.Conv2d(inputs, outputs, 1, device="cpu")
        ways: dict[str, Callable[[], Tensor]] = {
            way: partial(norm_act, x, norm=norm, relu=True, conv=conv, way=way) for way in (FUSED, APART)
        }
        return {name: tuning.with_backward(run, [x, conv.weight]) for name, run in ways.items()}

    key = f"norm and conv 1x1 {inputs} to {outputs} on {images}x{height}x{width}, {mode[:3]}"
    return tuning.choose(key, torch.device("cpu"), trials)


def norm_act(
    *new: Tensor,
    norm: nn.BatchNorm2d,
    relu: bool = False,
    pool: int = 1,
    conv: nn.Conv2d | None = None,
    run: DenseRun | None = None,
    goes_on: bool = False,
    passes: bool = False,
    way: str | None = None,
) -> Any:
    """Batch norm of the pieces that `run` has so far and the `new` ones, then each stage that is asked for."""
    run = run or DenseRun()
    pieces = list(map(_maps, new))
    run.pieces += pieces
    first = run.pieces[0]
    if any(piece.shape[2:] != first.shape[2:] for piece in pieces):
        raise RuntimeError(f"can't concatenate maps of sizes {[tuple(piece.shape[2:]) for piece in run.pieces]}")
    # A narrow convolution always stays inside: that is faster, and keeps a dense run's memory linear in its depth.
    if conv and not way and first.is_cpu and conv.out_channels > 64:
        sizes = _trial_images(first), tuning.power_of_two(conv.in_channels), *first.shape[2:], conv.out_channels
        way = _best_projection(*sizes, _mode(first))
    y, x = _project(run, pieces, norm, Stages(relu, pool), None if way == APART else conv, goes_on, passes)
    y = convolve(y, conv) if conv and way == APART else y
    return (y, x) if passes else y


def gather_kinds(*maps: Tensor) -> Kinds:
    if any(kind.shape != maps[0].shape for kind in maps):
        raise RuntimeError(f"can't stack maps of shapes {[tuple(kind.shape) for kind in maps]}")
    return Kinds(list(map(_maps, maps)))


def kind_means(kinds: Kinds) -> Tensor:
    if not torch.is_grad_enabled():
        return functions.means_of(kinds.maps)
    means, kinds.token = functions.Means.apply(kinds.weights, *kinds.maps)
    return means


def mix(kinds: Kinds, weights: Tensor, addend: Tensor | None = None) -> Tensor:
    if addend is not None and addend.shape != kinds.maps[0].shape:
        return mix(kinds, weights) + addend
    weights = _checked(weights.float(), kinds.maps[0].shape[0] * len(kinds.maps), kinds.maps[0])
    addend = None if addend is None else _maps(addend)
    if not torch.is_grad_enabled():
        return kernels_for(weights).mix(kinds.maps, weights, addend)
    return functions.Mix.apply(kinds, kinds.token, weights, addend)
