"""The effective receptive field: how much each input pixel really moves one position of a layer."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor, nn

from ..analysis import ReceptiveField, Report
from ..diagnostics import error
from ..ir import dims_text, layers_of
from ..plots.figures import drawing
from .features import find_steps, tapped

SAMPLES, BATCH = 16, 4
SHARE = 0.95


class EffectiveField(NamedTuple):
    path: str
    theory: ReceptiveField
    starts: list[float]  # of the theoretical field of the position that was measured
    influence: Tensor  # on each input position; the largest is 1
    size: tuple[int, ...]  # along each axis, the span that holds SHARE of the influence


def measure(model: nn.Module, report: Report, path: str | None) -> EffectiveField:
    """By gradients on noise, at the middle of the layer at `path`, or of the last that has a local field."""
    network = report.network
    if len(network.inputs) > 1 or network.input_shape.rank > 3:
        raise error("effective", "this needs a network with one input, of 1 or 2 spatial axes")
    steps = find_steps(network, [path]).values() if path else layers_of(network.body)
    if not (step := report.last_local(steps)):
        raise error("effective", f"{repr(path) if path else network.name} has no local receptive field")
    path, tensor = step.name, step.output
    shape, theory = network.shapes[tensor], report.field(tensor)
    assert theory
    middle: list[Any] = [dim // 2 if role == "s" else slice(None) for dim, role in zip(*shape, strict=True)]
    model = tapped(model, network, {path: step}).eval()
    influence, random = torch.zeros(network.input_shape.size), torch.Generator().manual_seed(0)
    for _ in range(SAMPLES // BATCH):
        x = torch.randn(BATCH, *network.input_shape.dims, generator=random, requires_grad=True)
        y = model(x)[path][:, *middle]
        influence += torch.autograd.grad(y, x, torch.randn(y.shape, generator=random))[0].abs().sum((0, 1))
    if not 0 < influence.max() < torch.inf:
        raise error("effective", f"the gradient from {path!r} to the input vanishes or overflows")

    def span(axis: int) -> int:
        shares = influence.movedim(axis, 0).reshape(influence.shape[axis], -1).sum(1).cumsum(0) / influence.sum()
        return int((shares < (1 + SHARE) / 2).sum() - (shares < (1 - SHARE) / 2).sum()) + 1

    axes = zip(report.local(tensor), shape.size, strict=True)
    starts = [float((pattern.at(length // 2) or (0, 0))[0]) for pattern, length in axes]
    return EffectiveField(path, theory, starts, influence / influence.max(), tuple(map(span, range(influence.dim()))))


def draw(field: EffectiveField, path: Path) -> None:
    with drawing(path, 5.6, 5) as figure:
        _draw(field, figure)


def _draw(field: EffectiveField, figure: Figure) -> None:
    axes = figure.subplots()
    outline: dict[str, Any] = {
        "fill": False,
        "edgecolor": "#0aa0c8",
        "linewidth": 2,
        "label": f"theoretical: {field.theory}",
    }
    if field.influence.dim() == 1:
        axes.stairs(field.influence.numpy(), fill=True, color="#c4520a")
        axes.add_patch(Rectangle((field.starts[0], 0), field.theory.size[0], 1, **outline))
    else:
        height, width = field.influence.shape
        figure.colorbar(
            axes.imshow(field.influence.numpy(), "magma", extent=(0, width, height, 0)), label="gradient", shrink=0.7
        )
        axes.add_patch(
            Rectangle((field.starts[1], field.starts[0]), field.theory.size[1], field.theory.size[0], **outline)
        )
    axes.use_sticky_edges = False
    axes.autoscale()
    figure.legend(loc="outside lower center")
    axes.set_title(f"{field.path}: {SHARE:.0%} of the gradient in {dims_text(field.size)}")
