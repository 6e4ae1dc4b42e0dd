"""Normalising and augmenting whole batches on the device.

All randomness comes in as a tensor. So a run can be replayed from any step, and a CUDA graph can hold this code.
"""

from math import log
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir.recipe import Augmentation, Cutout, Flip, Mixup, Preprocessing, RandomResizedCrop, Translate
from .samples import UNLABELLED

DRAWS = 4  # random numbers for each sample and augmentation


class Batch(NamedTuple):
    inputs: tuple[Tensor, ...]  # images are (image, channel, row, column)
    labels: Any
    # After mixup, the share of each image that is its own. The rest is the image before it.
    own_share: Tensor | None = None


class Pipeline:
    def __init__(
        self, preprocessing: Preprocessing | None, device: torch.device, augment: tuple[Augmentation, ...] = ()
    ) -> None:
        """Without `preprocessing`, a batch is a tuple of inputs, which pass as they are."""
        self.preprocessing, self.augment = preprocessing, augment
        if preprocessing:
            self.mean, self.std = (
                torch.tensor(values, device=device) for values in (preprocessing.mean, preprocessing.std)
            )

    def draw(self, order: np.ndarray, random: np.random.Generator, seed: int = 0, epoch: int = 0) -> Tensor:
        """The random numbers for an epoch, which visits the samples in `order`."""
        count = len(order)
        draws = random.random((count, len(self.augment), DRAWS), dtype=np.float32)
        for index, step in enumerate(self.augment):
            if isinstance(step, Mixup):
                draws[:, index, 0] = random.beta(step.alpha, step.alpha, count)
            elif isinstance(step, Flip) and step.alternating:
                first = np.random.default_rng([seed, index, 0, 2]).integers(2, size=order.max() + 1)
                draws[:, index, 0] = (first[order] + epoch) % 2
        return torch.from_numpy(draws)

    def normalised(self, images: Tensor) -> Tensor:
        return ((images / 255 if images.dtype == torch.uint8 else images) - self.mean) / self.std

    def __call__(self, images: Any, labels: Any, draws: Tensor | None = None) -> Batch:
        """Labels that are masks, of (image, row, column), move with their images."""
        if not self.preprocessing:
            return Batch(images, labels)
        x = self.normalised(images)
        size, has_masks, own_share = self.preprocessing.input[1:], labels.dim() == 3, None
        for index, step in enumerate(self.augment):
            assert draws is not None
            random = draws[:, index]
            match step:
                case Flip():
                    x = _flip(x, random)
                    labels = _flip(labels[..., None], random)[..., 0] if has_masks else labels
                case Translate(border="reflect"):
                    x = _translate(x, step.by, random, None)
                    labels = _translate(labels[..., None], step.by, random, None)[..., 0] if has_masks else labels
                case Translate():
                    x = _translate(x, step.by, random, 0)  # the mean colour, once normalised
                    labels = _translate(labels[..., None], step.by, random, UNLABELLED)[..., 0] if has_masks else labels
                case Cutout():
                    x = _cutout(x, step.size, random)
                case RandomResizedCrop():
                    grid = _crop_grid(x, step, random, size)
                    x = _sampled(x, grid, "bilinear")
                    if has_masks:
                        labels = _sampled(labels[..., None].float(), grid, "nearest")[..., 0].to(labels.dtype)
                case Mixup():
                    own_share = random[:, 0]
                    x = torch.lerp(x.roll(1, 0), x, own_share[:, None, None, None])
        return Batch((x.contiguous().permute(0, 3, 1, 2),), labels, own_share)


def _flip(x: Tensor, random: Tensor) -> Tensor:
    return torch.where(random[:, 0, None, None, None] < 0.5, x.flip(2), x)


def _pixels(extent: float, side: int) -> int:
    return min(side, extent if isinstance(extent, int) else round(extent * side))


def _translate(x: Tensor, by: float, random: Tensor, fill: int | None) -> Tensor:
    """Without `fill`, the border is the image's reflection."""
    images, height, width, _ = x.shape
    down, across = _pixels(by, height), _pixels(by, width)
    if fill is None:
        padded = _reflected(_reflected(x, 1, down), 2, across)
    else:
        padded = F.pad(x, (0, 0, across, across, down, down), value=fill)
    top, left = (random[:, 0] * (2 * down + 1)).long(), (random[:, 1] * (2 * across + 1)).long()
    windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
    return windows[torch.arange(images, device=x.device), top.clamp(max=2 * down), left.clamp(max=2 * across)]


def _reflected(x: Tensor, axis: int, by: int) -> Tensor:
    """F.pad's reflection, which would refuse a border as wide as the image, and masks of whole numbers on a GPU."""
    last = x.shape[axis] - 1
    places = torch.arange(-by, last + by + 1, device=x.device) % max(1, 2 * last)
    return x.index_select(axis, last - (last - places).abs())


def _cutout(x: Tensor, size: float, random: Tensor) -> Tensor:
    def inside(axis: int) -> Tensor:
        length = x.shape[axis + 1]
        side = _pixels(size, length)
        offsets = torch.arange(length, device=x.device) - ((random[:, axis, None] * length).long() - side // 2)
        return (offsets >= 0) & (offsets < side)

    return x.masked_fill(inside(0)[:, :, None, None] & inside(1)[:, None, :, None], 0)


def _crop_grid(x: Tensor, crop: RandomResizedCrop, random: Tensor, size: tuple[int, ...]) -> Tensor:
    area = crop.scale[0] + random[:, 0] * (crop.scale[1] - crop.scale[0])
    ratio = (log(crop.ratio[0]) + random[:, 1] * log(crop.ratio[1] / crop.ratio[0])).exp()
    sides = torch.stack([area * ratio, area / ratio], 1).sqrt().clamp(max=1)
    centres = (2 * random[:, 2:] - 1) * (1 - sides)
    # grid_sample counts from -1 to 1 across the image.
    across, down = (
        ((2 * torch.arange(length, device=x.device) + 1) / length - 1) * sides[:, axis, None] + centres[:, axis, None]
        for axis, length in enumerate(reversed(size))
    )
    # Staying within the outermost pixels is what border padding does, which Apple's GPUs lack.
    across, down = (line.clamp(1 / n - 1, 1 - 1 / n) for line, n in ((across, x.shape[2]), (down, x.shape[1])))
    return torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), 3)


def _sampled(x: Tensor, grid: Tensor, mode: str) -> Tensor:
    return F.grid_sample(x.permute(0, 3, 1, 2), grid, mode, align_corners=False).permute(0, 2, 3, 1)
