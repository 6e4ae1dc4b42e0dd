"""One class for each pixel."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.augment import Batch
from ..data.samples import SEGMENTATION, UNLABELLED, Samples
from ..data.scenes import Crops, Scenes
from ..data.store import Batches
from ..ir.recipe import Bce, CrossEntropy, Dice, Focal, Preprocessing, Tiles
from . import metrics
from .base import CONFUSION, Figures, Forward, Observed, ranking, ranking_text
from .classification import Exclusive
from .losses import one_hot


def _starts(length: int, tile: int, overlap: float) -> list[int]:
    """Evenly spread, from one edge to the other."""
    count = -(-(length - tile) // max(1, round(tile * (1 - overlap)))) + 1
    return np.linspace(0, length - tile, count).round().astype(int).tolist()


def _tent(length: int, device: torch.device) -> Tensor:
    """A tile counts most at its centre, where it has the most context."""
    places = torch.arange(length, device=device) + 0.5
    return torch.minimum(places, length - places)


class Segmentation(Exclusive):
    name = SEGMENTATION
    known_losses = (CrossEntropy, Dice, Focal, Bce)
    chosen_by, tallied = "miou", "pixel_accuracy"
    unsuited = ("resolution", "test_shift")

    @classmethod
    def fits(cls, shape: tuple[int, ...], inputs: tuple[int, ...], classes: int) -> bool:
        return shape[1:] == inputs[1:] and (shape[0] == classes or (shape[0], classes) == (1, 2))

    @classmethod
    def output_hint(cls, shape: tuple[int, ...]) -> str:
        return "it must give a map for each class at the input's size: end it with conv(classes, 1), and upsample"

    def store(self, samples: Samples, how: Preprocessing | None, trains: bool = False, keeps: bool = True) -> Batches:
        assert how
        return Crops(samples, how, self.device) if trains else Scenes(samples, how, self.device, keeps)

    def losses(self, scores: Tensor, labels: Tensor, in_training: bool) -> Tensor:
        """The mean over each image's labelled pixels, so that a batch can be shared out in any way."""
        is_labelled = labels != UNLABELLED
        labels = labels.long() * is_labelled

        def by_pixel(loss: Any) -> Tensor:
            values = self.weighted(scores, labels, loss, in_training)
            return torch.where(is_labelled, values, 0).sum((1, 2)) / is_labelled.sum((1, 2)).clamp(min=1)

        if not isinstance(self.loss, Dice):
            return by_pixel(self.loss)
        chances = scores.softmax(1) * is_labelled[:, None]
        truth = one_hot(labels, scores.shape[1]) & is_labelled[:, None]
        areas = truth.sum((2, 3))
        dice = 2 * (chances * truth).sum((2, 3)) / (chances.sum((2, 3)) + areas).clamp(min=1)
        # A class that the image lacks has no overlap to gain.
        weights = (areas > 0) * (self.weights if in_training and self.weights is not None else 1.0)
        values = ((1 - dice) * weights).sum(1) / weights.sum(1).clamp(min=1e-12)
        return values + self.loss.cross_entropy * by_pixel(CrossEntropy()) if self.loss.cross_entropy else values

    def targets(self, labels: Tensor) -> Tensor:
        return labels.long()

    def tally(self, scores: Tensor, labels: Tensor) -> Tensor:
        return (scores.max(1).indices == labels).sum((1, 2)) / (labels != UNLABELLED).sum((1, 2)).clamp(min=1)

    def infer(self, forward: Forward, batch: Batch) -> Tensor:
        """At the size of the masks, which is the images' own."""
        (x,), size, fit = batch.inputs, batch.labels.shape[1:], self.recipe.preprocess
        if not isinstance(fit, Tiles):
            return F.interpolate(self.run(forward, x), size, mode="bilinear")
        _, rows, columns = self.settings.input
        assert isinstance(rows, int) and isinstance(columns, int)
        if size[0] < rows or size[1] < columns:
            x = F.pad(x, (0, max(0, columns - size[1]), 0, max(0, rows - size[0])), "replicate")
        if x.shape[2:] == (rows, columns):
            return self.run(forward, x)[..., : size[0], : size[1]]
        places = product(_starts(x.shape[2], rows, fit.overlap), _starts(x.shape[3], columns, fit.overlap))
        windows = [np.s_[..., top : top + rows, left : left + columns] for top, left in places]
        tent = _tent(rows, x.device)[:, None] * _tent(columns, x.device)
        total, cover = x.new_zeros(len(x), len(self.classes), *x.shape[2:]), x.new_zeros(x.shape[2:])
        at_once = max(1, self.recipe.images_at_once() // len(x))
        for start in range(0, len(windows), at_once):
            own = windows[start : start + at_once]
            scores = self.run(forward, torch.cat([x[window] for window in own]))
            for window, part in zip(own, scores.split(len(x)), strict=True):
                total[window] += part * tent
                cover[window] += tent
        return total.div_(cover)[..., : size[0], : size[1]]

    def notes(self, scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
        count = len(self.classes)
        pairs = (labels.long() * count + scores.max(1).indices)[labels != UNLABELLED]
        return {CONFUSION: pairs.bincount(minlength=count * count).view(count, count)}

    def figures(self, observed: Observed) -> Figures:
        matrix = observed[CONFUSION]
        hits, true, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
        own, iou = metrics.from_counts(hits, true, predicted), metrics.ratio(hits, true + predicted - hits)
        overall = {"miou": metrics.mean(iou), "pixel_accuracy": float(metrics.ratio(hits.sum(), true.sum()))}
        per_class = {"pixels": true, "iou": iou, "dice": own.pop("f1"), **own}
        return Figures(overall, per_class, np.stack([*matrix.nonzero(), matrix[matrix > 0]]))

    def predictions(self, scores: Tensor, top: int) -> list[dict[str, Any]]:
        """Each class's share of the image, and the mask."""
        masks = scores.max(1).indices.cpu()
        counts = torch.stack([mask.flatten().bincount(minlength=len(self.classes)) for mask in masks])
        ranked = ranking(self.classes, counts.double() / masks[0].numel(), len(self.classes), "share")
        return [
            {"predictions": [each for each in row if each["share"]], "mask": mask.to(torch.uint8).numpy()}
            for row, mask in zip(ranked, masks, strict=True)
        ]

    def cells(self, prediction: Mapping[str, Any]) -> list[tuple[str, Any]]:
        shares = {each["class"]: each["share"] for each in prediction["predictions"]}
        return [(name, shares.get(name, 0.0)) for name in self.classes]

    def text(self, prediction: Mapping[str, Any]) -> str:
        return ranking_text(prediction["predictions"], "share")
