"""A run as a file for other programs: what it says of itself, and a graph that starts from pixels."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..interop.export import export
from ..runs.record import Record
from .inference import CPU, preprocessing_of, scorer_of
from .run import Run


def description(record: Record, shape: tuple[int, ...], takes_pixels: bool) -> dict[str, Any]:
    how = record.preprocessing
    if not how:
        return {"task": record.task}
    preprocessing = how.model_dump(mode="json", exclude={"coarse"}) | {"input": shape, "in_graph": takes_pixels}
    return {"task": record.task, "classes": record.classes, "preprocessing": preprocessing}


class FromPixels(nn.Module):
    """From resized images of (image, row, column, channel) to the numbers that `predict` gives."""

    def __init__(self, run: Run, best: bool) -> None:
        super().__init__()
        self.scorer, self.range = scorer_of(run, best, CPU), preprocessing_of(run).range
        self.model = self.scorer.model

    def forward(self, pixels: Tensor) -> Tensor:
        if self.range:
            pixels = (pixels - self.range[0]) / (self.range[1] - self.range[0])
        x = self.scorer.pipeline.normalised(pixels).permute(0, 3, 1, 2)
        return self.scorer.task.result(self.scorer.task.run(self.model, x))

    def example(self, noise: Tensor) -> Tensor:
        low, high = self.range or (0, 255)
        return (low + noise.sigmoid() * (high - low)).to(torch.float32 if self.range else torch.uint8)


def export_from_pixels(run: Run, best: bool, path: Path) -> float:
    model, (channels, height, width) = FromPixels(run, best), preprocessing_of(run).input
    about = description(run.record, (channels, height, width), True)
    return export(model, {"pixels": (height, width, channels)}, path, about, model.example)
