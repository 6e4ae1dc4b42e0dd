"""The numerical rank of feature maps: how many dimensions they span. docs/experiments.md has the definitions."""

from collections.abc import Iterable
from os import PathLike
from statistics import median_low
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..diagnostics import error
from ..emit.table import aligned
from ..ir import Network, Shape, Step
from .features import tapped

# Rounding in float32 makes singular values of about 1e-7 of the largest, which must not count.
LEAST_TOLERANCE = 1e-6
LABELLED_STEPS = 60


class Rank(NamedTuple):
    path: str
    maps: int
    pixels: int
    per_image: list[int]
    across_images: int

    @property
    def ceiling(self) -> int:
        return min(self.maps, self.pixels)

    @property
    def ceiling_across_images(self) -> int:
        return min(self.maps, self.pixels * len(self.per_image))

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "ceiling": self.ceiling, "ceiling_across_images": self.ceiling_across_images}


def _count(gram: Tensor, tolerance: float) -> Tensor:
    """A Gram matrix's eigenvalues are the squared singular values, and in float64 they are exact enough."""
    squares = torch.linalg.eigvalsh(gram)
    return (squares > tolerance**2 * squares[..., -1:]).sum(-1)


def _smaller_gram(matrix: Tensor) -> Tensor:
    return matrix @ matrix.mT if matrix.shape[-2] <= matrix.shape[-1] else matrix.mT @ matrix


class _Span:
    """One step's maps, batch by batch."""

    def __init__(self, shape: Shape, tolerance: float) -> None:
        self.axis, self.tolerance = 1 + (shape.channel_axis or 0), tolerance
        self.maps = shape.dims[self.axis - 1] if shape.rank else 1
        self.pixels = shape.values // self.maps
        self.per_image: list[int] = []
        # The images side by side, until the Gram matrix of the maps is the smaller thing to keep.
        self.columns = torch.empty(self.maps, 0, dtype=torch.float64)
        self.gram: Tensor | None = None

    def add(self, y: Tensor) -> None:
        y = y.movedim(self.axis, 1) if y.dim() > 1 else y
        matrices = y.reshape(len(y), self.maps, self.pixels).double()
        grams = _smaller_gram(matrices)
        self.per_image += _count(grams, self.tolerance).tolist()
        if self.maps <= self.pixels:
            self._gather(grams.sum(0))
            return
        self.columns = torch.cat([self.columns, *matrices], 1)
        if self.gram is not None or self.columns.shape[1] >= self.maps:
            self._gather(self.columns @ self.columns.T)
            self.columns = self.columns[:, :0]

    def _gather(self, gram: Tensor) -> None:
        self.gram = gram if self.gram is None else self.gram + gram

    def rank(self, path: str) -> Rank:
        gram = _smaller_gram(self.columns) if self.gram is None else self.gram
        return Rank(path, self.maps, self.pixels, self.per_image, int(_count(gram, self.tolerance)))


class Ranks:
    """`steps` has a `Rank` for each step that was measured. Printed, it is a table."""

    def __init__(
        self, model: nn.Module, network: Network, steps: dict[str, Step], batches: Iterable[Tensor], tolerance: float
    ) -> None:
        if not LEAST_TOLERANCE <= tolerance < 1:
            raise error("argument", f"the tolerance must be from {LEAST_TOLERANCE:g} to under 1, but is {tolerance:g}")
        spans = {path: _Span(network.shapes[step.output], tolerance) for path, step in steps.items()}
        model = tapped(model, network, steps).eval()
        with torch.no_grad():
            for x in batches:
                for path, y in model(x).items():
                    if not y.isfinite().all():
                        raise error("rank", f"the output of {path!r} is not finite, so it has no rank")
                    spans[path].add(y)
        self.name, self.tolerance = network.name, tolerance
        self.steps = [span.rank(path) for path, span in spans.items()]
        self.images = len(self.steps[0].per_image)

    def to_json(self) -> dict[str, Any]:
        steps = [step.to_json() for step in self.steps]
        return {"name": self.name, "images": self.images, "tolerance": self.tolerance, "steps": steps}

    def __repr__(self) -> str:
        rows = [["Step", "Maps", "Pixels", "Rank in one image", "Least", "Most", "Ceiling", "Across images", "Ceiling"]]
        for step in self.steps:
            each = [summary(step.per_image) for summary in (median_low, min, max)]
            figures = step.maps, step.pixels, *each, step.ceiling, step.across_images, step.ceiling_across_images
            rows.append([step.path, *(f"{figure:,}" for figure in figures)])
        method = f"A singular value counts if it is over {self.tolerance:g} of the largest."
        return f"{aligned(rows, range(1, 9))}\n\nThe rank in one image is the median of {self.images}. {method}"

    def plot(self, path: str | PathLike[str]) -> None:
        from ..plots.figures import drawing

        steps, places = self.steps, range(len(self.steps))
        with drawing(path, 9, 4.8) as figure:
            axes = figure.subplots()
            edges = [place - 0.5 for place in range(len(steps) + 1)]
            axes.stairs([step.maps for step in steps], edges, fill=True, color="0.92", label="maps")
            ceilings = [step.ceiling for step in steps]
            axes.stairs(ceilings, edges, baseline=None, color="0.3", linestyle="--", label="ceiling for one image")
            axes.plot([step.across_images for step in steps], "C1s-", ms=4, label=f"across {self.images} images")
            least, middle, most = ([pick(step.per_image) for step in steps] for pick in (min, median_low, max))
            axes.plot(middle, "C0o-", ms=4, label="one image: median and range")
            axes.fill_between(places, least, most, color="C0", alpha=0.25, lw=0)
            every = -(-len(steps) // LABELLED_STEPS)
            axes.set_xticks(places[::every], [step.path for step in steps[::every]], rotation=90, fontsize=8)
            axes.set(title=f"{self.name}: singular values over {self.tolerance:g} of the largest", ylabel="rank")
            figure.legend(loc="outside lower center", ncols=4, fontsize=9)
