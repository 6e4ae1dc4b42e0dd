"""Normalising and augmenting whole batches on the device.

All randomness comes in as a tensor. So a run can be replayed from any step, and a CUDA graph can hold this code.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir.recipe import (
    Augmentation,
    CutMix,
    Cutout,
    Flip,
    Mixing,
    Mixup,
    Preprocessing,
    RandomResizedCrop,
    Translate,
    VerticalFlip,
)
from .boxes import random_boxes
from .samples import UNLABELLED

DRAWS = 4  # random numbers for each sample and augmentation


class Batch(NamedTuple):
    inputs: tuple[Tensor, ...]  # images are (image, channel, row, column)
    labels: Any
    # After mixing, the share of each image that is its own. The rest is the image before it.
    own_share: Tensor | None = None


class Pipeline:
    def __init__(
        self, preprocessing: Preprocessing | None, device: torch.device, augment: tuple[Augmentation, ...] = ()
    ) -> None:
        """Without `preprocessing`, a batch is a tuple of inputs, which pass as they are."""
        self.preprocessing, self.augment = preprocessing, augment
        self.mixing = [index for index, step in enumerate(augment) if isinstance(step, Mixing)]
        if preprocessing:
            self.size = preprocessing.input[1:]
            self.mean, self.std = (
                torch.tensor(values, device=device) for values in (preprocessing.mean, preprocessing.std)
            )

    def draw(self, order: np.ndarray, random: np.random.Generator, seed: int = 0, epoch: int = 0) -> Tensor:
        """The random numbers for an epoch, which visits the samples in `order`."""
        count = len(order)
        draws = random.random((count, len(self.augment), DRAWS), dtype=np.float32)
        for index, step in enumerate(self.augment):
            if isinstance(step, Mixing):
                draws[:, index, 0] = random.beta(step.alpha, step.alpha, count)
            elif isinstance(step, RandomResizedCrop):
                draws[:, index] = random_boxes(step, self.size, count, random, self.size[1] / self.size[0])
            elif isinstance(step, Flip | VerticalFlip) and step.alternating:
                first = np.random.default_rng([seed, index, 0, 2]).integers(2, size=order.max() + 1)
                draws[:, index, 0] = (first[order] + epoch) % 2
        return torch.from_numpy(draws)

    def normalised(self, images: Tensor) -> Tensor:
        return ((images / 255 if images.dtype == torch.uint8 else images) - self.mean) / self.std

    def __call__(self, images: Any, labels: Any, draws: Tensor | None = None) -> Batch:
        """Labels that are masks, of (image, row, column), move with their images."""
        if not self.preprocessing:
            return Batch(images, labels)
        x, masks, own_share = self.normalised(images), labels if labels.dim() == 3 else None, None
        steps = list(enumerate(self.augment))
        if masks is not None:  # a mixed image has two masks, and only its own would move with it
            steps.sort(key=lambda pair: pair[0] in self.mixing)
        for index, step in steps:
            assert draws is not None
            random = draws[:, index]
            match step:
                case Flip() | VerticalFlip():
                    x, masks = _flip(x, masks, random, 2 if isinstance(step, Flip) else 1)
                case Translate():
                    x, masks = translate(step, x, masks, random)
                case Cutout():
                    x = cutout(step, x, random)
                case RandomResizedCrop():
                    x, masks = _crop(x, masks, random)
                case Mixup() | CutMix():
                    share = self._share(index, draws)
                    if isinstance(step, Mixup):
                        x = torch.lerp(x.roll(1, 0), x, share[:, None, None, None])
                    else:
                        x, masks, share = _cutmix(x, masks, share, random[:, 1:])
                    own_share = share if own_share is None else own_share * share
        return Batch((x.contiguous().permute(0, 3, 1, 2),), labels if masks is None else masks, own_share)

    def _share(self, index: int, draws: Tensor) -> Tensor:
        """Of several ways to mix, a batch gets one. For the others, each image stays wholly its own."""
        chosen = (draws[:1, self.mixing[0], 3] * len(self.mixing)).long()
        return torch.where(chosen == self.mixing.index(index), draws[:, index, 0], 1)


def _flip(x: Tensor, masks: Tensor | None, random: Tensor, axis: int) -> tuple[Tensor, Tensor | None]:
    flips = random[:, 0, None, None] < 0.5
    masks = None if masks is None else torch.where(flips, masks.flip(axis), masks)
    return torch.where(flips[..., None], x.flip(axis), x), masks


def _pixels(extent: float, side: int) -> int:
    return min(side, extent if isinstance(extent, int) else round(extent * side))


def translate(step: Translate, x: Tensor, masks: Tensor | None, random: Tensor) -> tuple[Tensor, Tensor | None]:
    """In `x`, as for `cutout`, the mean colour is 0."""
    reflects = step.border == "reflect"
    if masks is not None:
        masks = _shifted(masks[..., None], step.by, random, None if reflects else UNLABELLED)[..., 0]
    return _shifted(x, step.by, random, None if reflects else 0), masks


def _shifted(x: Tensor, by: float, random: Tensor, fill: int | None) -> Tensor:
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


def _patches(x: Tensor, sides: list[Any], centres: Tensor) -> Tensor:
    """For each image, which pixels lie in a rectangle. It may reach past the edges."""

    def inside(axis: int) -> Tensor:
        length, side = x.shape[axis + 1], sides[axis]
        offsets = torch.arange(length, device=x.device) - ((centres[:, axis, None] * length).long() - side // 2)
        return (offsets >= 0) & (offsets < side)

    return inside(0)[:, :, None] & inside(1)[:, None, :]


def cutout(step: Cutout, x: Tensor, random: Tensor) -> Tensor:
    return x.masked_fill(_patches(x, [_pixels(step.size, length) for length in x.shape[1:3]], random)[..., None], 0)


def _cutmix(x: Tensor, masks: Tensor | None, share: Tensor, centres: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """Also gives the share of each label that is left, which is all of a mask that took its patch too."""
    pasted = _patches(x, [((1 - share[:, None]).sqrt() * length).long() for length in x.shape[1:3]], centres)
    x = torch.where(pasted[..., None], x.roll(1, 0), x)
    if masks is None:
        return x, None, 1 - pasted.sum((1, 2)) / (x.shape[1] * x.shape[2])
    return x, torch.where(pasted, masks.roll(1, 0), masks), torch.ones_like(share)


def _crop(x: Tensor, masks: Tensor | None, boxes: Tensor) -> tuple[Tensor, Tensor | None]:
    """Each image's box, enlarged to the whole."""

    def places(axis: int) -> Tensor:
        length, start, side = x.shape[axis + 1], boxes[:, axis, None], boxes[:, axis + 2, None]
        within = ((torch.arange(length, device=x.device) + 0.5) * side / length).clamp(min=0.5).minimum(side - 0.5)
        return 2 * (start + within) / length - 1  # grid_sample counts from -1 to 1 across the image

    def sampled(maps: Tensor, mode: str) -> Tensor:
        return F.grid_sample(maps.permute(0, 3, 1, 2), grid, mode, align_corners=False).permute(0, 2, 3, 1)

    grid = torch.stack(torch.broadcast_tensors(places(1)[:, None, :], places(0)[:, :, None]), 3)
    if masks is not None:
        masks = sampled(masks[..., None].float(), "nearest")[..., 0].to(masks.dtype)
    return sampled(x, "bilinear"), masks
