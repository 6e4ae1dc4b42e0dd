"""What the rewritten `forward` calls. Each function reads the plain modules' own weights, every time.

With `passes`, a function returns its input as well: see `source.PASS_INPUT_ON`.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.cpu import pooling, small, statistics
from ..kernels.cpu.pointwise import Stages
from ..ops import Window
from . import functions, products, tuning
from .functions import DenseRun, Kinds, as_maps, kernels_for

__all__ = ["DenseRun", "convolve", "gather_kinds", "kind_means", "linear", "max_pool", "mix", "norm_act", "small_chain"]

FUSED, APART = "fused", "apart"
SMALL_STAGES: dict[int, Callable[[Tensor, float], Tensor]] = {
    small.RELU: lambda x, eps: x.relu(),
    small.SIGMOID: lambda x, eps: x.sigmoid(),
    small.SOFTMAX: lambda x, eps: x.softmax(1),
    small.NORMALIZE_1: lambda x, eps: F.normalize(x, 1, eps=eps),
    small.NORMALIZE_2: lambda x, eps: F.normalize(x, 2, eps=eps),
}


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


def convolve(
    x: Tensor, conv: nn.Conv2d, relu: bool = False, norm: nn.BatchNorm2d | None = None, passes: bool = False
) -> Any:
    outputs, side = conv.out_channels, conv.kernel_size[0]
    weight, bias = _weights(conv, outputs, x.shape[1] * side * side, x)
    way = products.way_to_convolve(x, outputs, side)
    if norm and products.can_scale(way) and not (norm.training or torch.is_grad_enabled()):
        _norm_weights(norm, outputs, x)
        y = products.infer(way, x, weight, *statistics.folded(norm, bias), relu)
    else:
        y, x = products.convolve(way, x, weight, bias, relu and not norm, passes)
        y = norm_act(y, norm=norm, relu=relu) if norm else y
    return (y, x) if passes else y


def linear(x: Tensor, layer: nn.Linear, relu: bool = False) -> Tensor:
    weight, bias = _weights(layer, layer.out_features, x.shape[1], x)
    return products.linear(products.way_for_linear(x, layer.out_features), x, weight, bias, relu)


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
        y, x = functions.MaxPool.apply(as_maps(x), Window(*window), passes)
    else:
        y = pooling.forward(as_maps(x), Window(*window), remembers=False)[0]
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
        y = kernels_for(first).project(run.pieces, run.table(norm, *affine), stages, *weights)
        return y, new[0] if passes else None
    y, x, run.token = functions.Normalize.apply(
        (run, norm, stages, goes_on, passes), run.token, *affine, *weights, *new
    )
    return y, x


@cache
def _best_projection(images: int, inputs: int, height: int, width: int, outputs: int, mode: products.Mode) -> str:
    def trials() -> tuning.Trials:
        x = products.sample(images, inputs, height, width, needs_gradient=mode.trains)
        norm, conv = nn.BatchNorm2d(inputs, device="cpu").eval(), nn.Conv2d(inputs, outputs, 1, device="cpu")
        ways: dict[str, Callable[[], Tensor]] = {
            way: partial(norm_act, x, norm=norm, relu=True, conv=conv, way=way) for way in (FUSED, APART)
        }
        return {name: tuning.with_backward(run, [x, conv.weight]) for name, run in ways.items()}

    key = f"norm and conv 1x1 {inputs} to {outputs} on {images}x{height}x{width}, {mode[:3]}"
    return tuning.choose(key, products.CPU, trials)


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
    pieces = list(map(as_maps, new))
    run.pieces += pieces
    first = run.pieces[0]
    if any(piece.shape[2:] != first.shape[2:] for piece in pieces):
        raise RuntimeError(f"can't concatenate maps of sizes {[tuple(piece.shape[2:]) for piece in run.pieces]}")
    # A narrow convolution always stays inside: that is faster, and keeps a dense run's memory linear in its depth.
    if conv and not way and first.is_cpu and conv.out_channels > 64:
        sizes = products.trial_images(first), tuning.power_of_two(conv.in_channels), *first.shape[2:], conv.out_channels
        way = _best_projection(*sizes, products.Mode.of(first))
    y, x = _project(run, pieces, norm, Stages(relu, pool), None if way == APART else conv, goes_on, passes)
    y = convolve(y, conv) if conv and way == APART else y
    return (y, x) if passes else y


def gather_kinds(*maps: Tensor) -> Kinds:
    if any(kind.shape != maps[0].shape for kind in maps):
        raise RuntimeError(f"can't stack maps of shapes {[tuple(kind.shape) for kind in maps]}")
    return Kinds(list(map(as_maps, maps)))


def kind_means(kinds: Kinds) -> Tensor:
    if not torch.is_grad_enabled():
        return functions.means_of(kinds.maps)
    means, kinds.token = functions.Means.apply(kinds.weights, *kinds.maps)
    return means


def mix(kinds: Kinds, weights: Tensor, addend: Tensor | None = None) -> Tensor:
    if addend is not None and addend.shape != kinds.maps[0].shape:
        return mix(kinds, weights) + addend
    weights = _checked(weights.float(), kinds.maps[0].shape[0] * len(kinds.maps), kinds.maps[0])
    addend = None if addend is None else as_maps(addend)
    if not torch.is_grad_enabled():
        return kernels_for(weights).mix(kinds.maps, weights, addend)
    return functions.Mix.apply(kinds, kinds.token, weights, addend)
