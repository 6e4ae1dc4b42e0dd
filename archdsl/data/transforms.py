"""Augmenting single images in the threads that decode them, for the steps that can't take a whole batch at once."""

from collections.abc import Sequence
from math import ceil, prod, sqrt

import numpy as np
import torch

from ..ir.recipe import (
    Augmentation,
    ColorJitter,
    Cutout,
    Flip,
    Mixing,
    Preprocessing,
    RandAugment,
    RandomErasing,
    RandomResizedCrop,
    Repeated,
    Rotate,
    Translate,
    TrivialAugment,
    VerticalFlip,
)
from .augment import DRAWS, cutout, translate
from .boxes import random_boxes
from .resizing import resized
from .samples import Samples

OF_ONE_IMAGE = Rotate | ColorJitter | RandAugment | TrivialAugment | RandomErasing
Steps = tuple[Augmentation, ...]
Masked = tuple[np.ndarray, np.ndarray | None]  # pixels of (row, column, channel), and any mask


def divided(steps: Steps, samples: Samples, how: Preprocessing | None) -> tuple[Steps, Steps]:
    """The steps for single images, and then those for batches on the device, which are cheaper."""
    if not how:
        return (), ()
    facts = samples.facts
    # Then a batch holds all that a crop can choose from.
    is_whole = samples.masks is not None or ((facts["height"] == how.input[1]) & (facts["width"] == how.input[2])).all()

    def needs_one_image(step: Augmentation) -> bool:
        if isinstance(step, RandomResizedCrop):
            return not (is_whole and step.interpolation == "bilinear" and crop_size(step, how) == how.input[1:])
        return isinstance(step, OF_ONE_IMAGE)

    steps = tuple(step for step in steps if not isinstance(step, Repeated))
    if not any(map(needs_one_image, steps)):
        return (), steps
    end = 1 + max(index for index, step in enumerate(steps) if isinstance(step, OF_ONE_IMAGE | RandomResizedCrop))
    # A flip is as good later, and mixing needs a batch.
    waiting = [step for step in steps[:end] if isinstance(step, Flip | VerticalFlip | Mixing)]
    return tuple(step for step in steps[:end] if step not in waiting), (*waiting, *steps[end:])


def crop_size(crop: RandomResizedCrop, how: Preprocessing) -> tuple[int, ...]:
    sides = how.input[1:]
    share = min(1, crop.size / min(sides)) if isinstance(crop.size, int) else crop.size
    return tuple(max(1, round(share * side)) for side in sides)


def training_size(steps: Sequence[Augmentation], how: Preprocessing) -> tuple[int, ...]:
    crops = [step for step in steps if isinstance(step, RandomResizedCrop)]
    return crop_size(crops[-1], how) if crops else how.input[1:]


class Transform:
    """What it does to an image depends only on a seed."""

    def __init__(self, steps: Steps, how: Preprocessing) -> None:
        self.steps, self.how = steps, how
        self.mean, self.std = (np.resize(values, how.input[0]) for values in (how.mean, how.std))
        # With a crop, it takes whole images. This short side gives the smallest crop of a 4:3 photo all its pixels.
        crop = next((step for step in steps if isinstance(step, RandomResizedCrop)), None)
        self.least_side = ceil(sqrt(0.75 * prod(crop_size(crop, how)) / min(crop.scale))) if crop else None

    def __call__(self, pixels: np.ndarray, mask: np.ndarray | None, seed: int) -> Masked:
        random = np.random.default_rng(seed)
        for step in self.steps:
            match step:
                case RandomResizedCrop():
                    size = crop_size(step, self.how)
                    window = _window(step, pixels, random, size[1] / size[0])
                    pixels = resized(pixels[window], size, step.interpolation)
                    mask = None if mask is None else resized(mask[window][..., None], size, "nearest")[..., 0]
                case RandomErasing():
                    pixels = self._erased(step, pixels, random) if random.random() < step.p else pixels
                case Translate() | Cutout():
                    pixels, mask = self._as_a_batch(step, pixels, mask, random)
                case Rotate() | ColorJitter() | RandAugment() | TrivialAugment():
                    from .operations import operated  # torchvision is slow to import

                    pixels, mask = operated(step, pixels, mask, _like(pixels, self.mean), random)
        return pixels, mask

    def _erased(self, step: RandomErasing, pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
        window, pixels = _window(step, pixels, random), pixels.copy()
        noise = random.standard_normal(pixels[window].shape) if step.fill == "noise" else 0
        pixels[window] = _like(pixels, self.mean + self.std * noise)
        return pixels

    def _as_a_batch(
        self, step: Translate | Cutout, pixels: np.ndarray, mask: np.ndarray | None, random: np.random.Generator
    ) -> Masked:
        x = torch.from_numpy((pixels / 255 if pixels.dtype == np.uint8 else pixels) - self.mean)[None]
        masks, draws = None if mask is None else torch.tensor(mask)[None], torch.from_numpy(random.random((1, DRAWS)))
        x, masks = translate(step, x, masks, draws) if isinstance(step, Translate) else (cutout(step, x, draws), masks)
        return _like(pixels, x[0].numpy() + self.mean), None if masks is None else masks[0].numpy()


def _window(
    step: RandomResizedCrop | RandomErasing, pixels: np.ndarray, random: np.random.Generator, aspect: float = 1.0
) -> tuple[slice, slice]:
    top, left, height, width = random_boxes(step, pixels.shape[:2], 1, random, aspect)[0]
    return slice(top, top + height), slice(left, left + width)


def _like(pixels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`values`, for which white is 1, in the type and units of `pixels`."""
    return ((255 * values).round().clip(0, 255) if pixels.dtype == np.uint8 else values).astype(pixels.dtype)
