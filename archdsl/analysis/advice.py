"""Advice on networks that are valid but could be better. A comment can silence each code."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from math import prod
from typing import Any

from ..diagnostics import Diagnostic, Source, Span
from ..ir import Layer, dims_text, layers_of, unused_layers
from .report import Report

Finding = tuple[Layer, str, str]  # with the message and the hint


def _layers(report: Report, *names: str) -> Iterator[tuple[Layer, Any]]:
    return ((layer, report.ops[layer.output]) for layer in layers_of(report.network.body) if layer.op in names)


def _pairs(report: Report, first: tuple[str, ...], second: tuple[str, ...]) -> Iterator[tuple[Layer, Any, Any]]:
    """Each layer that only one layer reads, with the ops of both."""
    network = report.network
    reads = Counter(
        [*network.outputs.values(), *(tensor for layer in layers_of(network.body) for tensor in layer.inputs)]
    )
    earlier = {layer.output: (layer, op) for layer, op in _layers(report, *first) if reads[layer.output] == 1}
    return ((*earlier[layer.inputs[0]], op) for layer, op in _layers(report, *second) if layer.inputs[0] in earlier)


def large_kernel(report: Report) -> Iterator[Finding]:
    for layer, op in _layers(report, "conv"):
        side = op.kernel[0]
        if side < 5 or side % 2 == 0 or set(op.kernel) != {side} or max(op.dilation) > 1 or op.groups > 1:
            continue
        count, taps = side // 2, 3**op.rank
        saved = op.weights - taps * op.out_channels * (op.in_channels + (count - 1) * op.out_channels)
        if saved > 0:
            message = f"{count} stacked convolutions of size 3 see as far as this one of size {side}"
            yield (
                layer,
                message,
                f"they would save {saved:,} of its {op.weights:,} weights, and allow activations between",
            )


def whole_image(report: Report) -> Iterator[Finding]:
    image = report.network.input_shape.size
    late = [
        layer
        for layer, op in _layers(report, "conv")
        if max(op.kernel) > 1
        and report.local(layer.inputs[0])
        and (field := report.field(layer.inputs[0]))
        and all(seen >= whole for seen, whole in zip(field.size, image, strict=False))
    ]
    if late:
        others = f", as do those of {len(late) - 1} later convolutions" if len(late) > 1 else ""
        message = f"the input of {late[0].name} already sees the whole {dims_text(image)} image{others}"
        yield late[0], message, "they add no reach: fewer strides, fewer layers or a larger input may serve as well"


def skipped_pixels(report: Report) -> Iterator[Finding]:
    for layer, op in _layers(report, "conv", "maxpool", "avgpool"):
        steps = getattr(op, "dilation", (1,) * op.rank)
        axes = zip(op.kernel, op.stride, steps, strict=True)
        share = prod(
            len({tap * step % stride for tap in range(min(taps, stride))}) / stride for taps, stride, step in axes
        )
        if share < 1:
            message = f"this {layer.op} never reads {1 - share:.0%} of its input's positions"
            yield layer, message, "use a kernel as large as the stride, or pool first"


def bias_before_norm(report: Report) -> Iterator[Finding]:
    for layer, op, _ in _pairs(report, ("conv", "conv_transpose", "linear"), ("batchnorm",)):
        if op.bias and (layer.op != "linear" or op.shape.rank == 1):
            yield layer, "the batch norm after this layer cancels its bias", "write bias = false"


def stacked_linear(report: Report) -> Iterator[Finding]:
    for layer, first, second in _pairs(report, ("conv", "linear"), ("conv", "linear")):
        # A depthwise and a pointwise convolution, or two oblong ones, are a factorisation on purpose.
        is_factored = any(op.groups > 1 or len(set(op.kernel)) > 1 for op in (first, second) if op.name == "conv")
        if first.name == second.name and not is_factored:
            message = f"nothing stands between this {layer.op} and the next, so together they are one linear map"
            yield layer, message, "put an activation between them"


def unused(report: Report) -> Iterator[Finding]:
    layers = unused_layers(report.network, report.network.outputs.values())
    read = {tensor for layer in layers for tensor in layer.inputs}
    for layer in layers:
        if layer.output not in read:
            yield layer, f"the result of this {layer.op} is never used", "remove it, or label it and use it with @"


CHECKS: dict[str, Callable[[Report], Iterator[Finding]]] = {
    check.__name__.replace("_", "-"): check
    for check in (large_kernel, whole_image, skipped_pixels, bias_before_norm, stacked_linear, unused)
}


@lru_cache(maxsize=32)
def _allowed(source: Source) -> set[tuple[int | None, str]]:
    """The codes that comments silence, each with its line, or with None for the whole file."""
    allowed: set[tuple[int | None, str]] = set()
    for number, line in enumerate(source.text.split("\n"), 1):
        if found := re.search(r"#\s*allow( everywhere)?:\s*([\w-]+(?:\s*,\s*[\w-]+)*)", line):
            where = None if found[1] else number + line.lstrip().startswith("#")
            allowed.update((where, code.strip()) for code in found[2].split(","))
    return allowed


def advise(report: Report) -> list[Diagnostic]:
    network = report.network
    first: dict[tuple[str, Span], Diagnostic] = {}
    for code, check in CHECKS.items():
        for layer, message, hint in check(report):
            first.setdefault((code, layer.span), Diagnostic(code, message, layer.span, hint, "advice"))
    # The file that names the network, and the one that holds its steps.
    everywhere = {entry for step in (network.body, *network.body.steps[:1]) for entry in _allowed(step.span.source)}
    return [
        found
        for (code, span), found in first.items()
        if (None, code) not in everywhere and not {(None, code), (span.line, code)} & _allowed(span.source)
    ]
