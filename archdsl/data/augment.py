"""Normalising and augmenting whole batches on the device.

All randomness comes in as a tensor. So a run can be replayed from any step, and a CUDA graph can hold this code.
"""

from math import log
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir.recipe import Augmentation, Cutout, Flip, Mixup, Preprocessing, RandomResizedCrop, Translate

DRAWS = 4  # random numbers for each sample and augmentation


class Batch(NamedTuple):
    x: Tensor  # (image, channel, row, column), in channels-last order
    labels: Tensor
    # After mixup, the share of each image that is its own. The rest is the image before it.
    own_share: Tensor | None = None


class Pipeline:
    def __init__(
        self, preprocessing: Preprocessing, device: torch.device, augment: tuple[Augmentation, ...] = ()
    ) -> None:
        self.size, self.augment = preprocessing.input[1:], augment
        self.mean, self.std = (
            torch.tensor(values, device=device) for values in (preprocessing.mean, preprocessing.std)
        )

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        """The random numbers for `count` samples."""
        draws = random.random((count, len(self.augment), DRAWS), dtype=np.float32)
        for index, step in enumerate(self.augment):
            if isinstance(step, Mixup):
                draws[:, index, 0] = random.beta(step.alpha, step.alpha, count)
        return torch.from_numpy(draws)

    def __call__(self, images: Tensor, labels: Tensor, draws: Tensor | None = None) -> Batch:
        x = ((images / 255 if images.dtype == torch.uint8 else images) - self.mean) / self.std
        own_share = None
        for index, step in enumerate(self.augment):
            assert draws is not None
            random = draws[:, index]
            match step:
                case Flip():
                    x = torch.where(random[:, 0, None, None, None] < 0.5, x.flip(2), x)
                case Translate():
                    x = _translate(x, step.by, random)
                case Cutout():
                    x = _cutout(x, step.size, random)
                case RandomResizedCrop():
                    x = _resized_crop(x, step, random, self.size)
                case Mixup():
                    own_share = random[:, 0]
                    x = torch.lerp(x.roll(1, 0), x, own_share[:, None, None, None])
        return Batch(x.contiguous().permute(0, 3, 1, 2), labels, own_share)


def _pixels(extent: float, side: int) -> int:
    return min(side, extent if isinstance(extent, int) else round(extent * side))


def _translate(x: Tensor, by: float, random: Tensor) -> Tensor:
    """What comes into view is zero, which is the mean colour once normalised."""
    images, height, width, _ = x.shape
    down, across = _pixels(by, height), _pixels(by, width)
    padded = F.pad(x, (0, 0, across, across, down, down))
    top, left = (random[:, 0] * (2 * down + 1)).long(), (random[:, 1] * (2 * across + 1)).long()
    windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
    return windows[torch.arange(images, device=x.device), top.clamp(max=2 * down), left.clamp(max=2 * across)]


def _cutout(x: Tensor, size: float, random: Tensor) -> Tensor:
    def inside(axis: int) -> Tensor:
        length = x.shape[axis + 1]
        side = _pixels(size, length)
        offsets = torch.arange(length, device=x.device) - ((random[:, axis, None] * length).long() - side // 2)
        return (offsets >= 0) & (offsets < side)

    return x.masked_fill(inside(0)[:, :, None, None] & inside(1)[:, None, :, None], 0)


def _resized_crop(x: Tensor, crop: RandomResizedCrop, random: Tensor, size: tuple[int, ...]) -> Tensor:
    area = crop.scale[0] + random[:, 0] * (crop.scale[1] - crop.scale[0])
    ratio = (log(crop.ratio[0]) + random[:, 1] * log(crop.ratio[1] / crop.ratio[0])).exp()
    sides = torch.stack([area * ratio, area / ratio], 1).sqrt().clamp(max=1)
    centres = (2 * random[:, 2:] - 1) * (1 - sides)
    # grid_sample counts from -1 to 1 across the image.
    across, down = (
        ((2 * torch.arange(length, device=x.device) + 1) / length - 1) * sides[:, axis, None] + centres[:, axis, None]
        for axis, length in enumerate(reversed(size))
    )
    grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), 3)
    return F.grid_sample(x.permute(0, 3, 1, 2), grid, padding_mode="border", align_corners=False).permute(0, 2, 3, 1)
