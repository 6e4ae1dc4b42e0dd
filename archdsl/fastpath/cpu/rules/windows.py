"""Pools and upsampling, and how a window moves."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ....kernels.cpu.pooling import MOST_TAPS
from ....kernels.cpu.registry import Sweep
from ....kernels.cpu.sliding import Slide, can_slide
from ... import composites
from .. import layers
from ..values import Trace, Value, require, shaped, with_last
from .arithmetic import binary, mean
from .table import RULES, rule


def per_axis(setting: Any, rank: int) -> list[int]:
    numbers = list(setting) if isinstance(setting, tuple | list) else [setting]
    require(len(numbers) in (1, rank) and all(type(n) is int and n >= 0 for n in numbers), "these settings")
    return numbers * (rank // len(numbers))


def sweeps_of(
    sizes: Sequence[int],
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool = False,
    padded: Any = None,
) -> list[Sweep]:
    """`padded` is what `F.pad` was to add first."""
    rank, sweeps = len(sizes), []
    extras = [*(padded or ()), *[0] * 2 * rank]
    require(len(extras) <= 4 * rank and min(extras) >= 0, "this padding")
    own = per_axis(0 if padding in ("same", "valid") else padding, rank)
    for axis, (size, taps, step, gap) in enumerate(
        zip(sizes, *(per_axis(x, rank) for x in (kernel, stride, dilation)), strict=True)
    ):
        require(min(taps, step, gap) > 0 and (padding != "same" or step == 1), "these settings")
        reach, at = (taps - 1) * gap, 2 * (rank - 1 - axis)
        before, after = (reach // 2, reach - reach // 2) if padding == "same" else (own[axis], own[axis])
        room = size + before + after + extras[at] + extras[at + 1] - reach - 1
        outputs = (room + (step - 1 if ceil_mode else 0)) // step + 1
        if ceil_mode and (outputs - 1) * step >= size + before:
            outputs -= 1
        require(room >= 0, "a window larger than its input")
        sweeps.append(Sweep(size, outputs, taps, step, before + extras[at], gap))
    return sweeps


@rule(composites.after_padding, opens=True)
def after_padding(trace: Trace, function: Any, pad: Any, fill: Any, input: Any, *arguments: Any, **named: Any) -> Value:
    require(fill == -torch.inf if function is F.max_pool2d else not fill, "padding with this value")
    return RULES[function].lower(trace, input, *arguments, **named, padded=pad)


def _pool(trace: Trace, x: Value, sweeps: list[Sweep], is_max: bool, transposed: bool = False) -> Value:
    down, across = sweeps
    require(can_slide(across) and down.taps * across.taps < MOST_TAPS, "so large a window")
    y = layers.pool(trace.tape, Slide(x.shape[0], x.shape[1], down, across, transposed), x.pieces, x.dtype, is_max)
    sizes = (sweep.inputs if transposed else sweep.outputs for sweep in sweeps)
    return shaped([y], (*x.shape[:2], *sizes), with_last(1, 4), x.dtype)


def _check_padding(kernel: Any, padding: Any) -> None:
    require(
        all(2 * own <= taps for own, taps in zip(per_axis(padding, 2), per_axis(kernel, 2), strict=True)),
        "this padding",
    )


@rule(F.max_pool2d, torch.max_pool2d, opens=True)
def max_pool2d(
    trace: Trace,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    padded: Any = None,
) -> Value:
    require(not return_indices and not (ceil_mode and padded), "these settings")
    _check_padding(kernel_size, padding)
    x = trace.maps(input)
    return _pool(
        trace, x, sweeps_of(x.shape[2:], kernel_size, stride or kernel_size, padding, dilation, ceil_mode, padded), True
    )


@rule(F.avg_pool2d, opens=True)
def avg_pool2d(
    trace: Trace,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Value:
    _check_padding(kernel_size, padding)
    x = trace.maps(input)
    sweeps = sweeps_of(x.shape[2:], kernel_size, stride or kernel_size, padding, 1, ceil_mode)
    if not divisor_override and all(
        sweep.taps == sweep.inputs and not sweep.padding and sweep.outputs == 1 for sweep in sweeps
    ):
        return mean(trace, x, (2, 3), True)
    sums = _pool(trace, x, sweeps, False)
    is_whole = all((s.outputs - 1) * s.stride + s.taps <= s.inputs + 2 * s.padding for s in sweeps)
    if divisor_override or (is_whole and (count_include_pad or not any(sweep.padding for sweep in sweeps))):
        return binary("mul", trace, sums, 1 / (divisor_override or sweeps[0].taps * sweeps[1].taps))
    # Windows at the edge count fewer positions: as many as a pool of ones finds.
    if count_include_pad:
        sweeps = [sweep._replace(inputs=sweep.inputs + 2 * sweep.padding, padding=0) for sweep in sweeps]
    shape = x.shape[0], 1, sweeps[0].inputs, sweeps[1].inputs
    ones = trace.tape.widened(1, x.extent._replace(pixels=shape[2] * shape[3], channels=1))
    return binary("div", trace, sums, _pool(trace, shaped([ones], shape, with_last(1, 4), x.dtype), sweeps, False))


@rule(F.adaptive_avg_pool2d)
def adaptive_avg_pool2d(trace: Trace, input: Any, output_size: Any) -> Value:
    x, wanted = trace.maps(input), per_axis(output_size, 2)
    require(all(count and size % count == 0 for size, count in zip(x.shape[2:], wanted, strict=True)), "uneven windows")
    kernel = [size // count for size, count in zip(x.shape[2:], wanted, strict=True)]
    return x if kernel == [1, 1] else avg_pool2d(trace, x, kernel)


@rule(F.interpolate)
def interpolate(
    trace: Trace,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *rest: Any,
    **others: Any,
) -> Value:
    require(
        mode == "nearest" and not any((*rest, *others.values())) and others.get("align_corners") is None, "this mode"
    )
    x = trace.maps(input)
    require((size is None) != (scale_factor is None), "these settings")
    if size is None:
        factors = list(scale_factor) if isinstance(scale_factor, tuple | list) else [scale_factor] * 2
    else:
        factors = [new / old for new, old in zip(per_axis(size, 2), x.shape[2:], strict=True)]
    require(len(factors) == 2 and all(factor in (1, 2, 4, 8) for factor in factors), "this factor")
    sweeps = [Sweep(old * int(n), old, int(n), int(n)) for old, n in zip(x.shape[2:], factors, strict=True)]
    return _pool(trace, x, sweeps, False, transposed=True)
