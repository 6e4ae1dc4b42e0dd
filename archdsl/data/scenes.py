"""Images with their masks by the batch: crops of one size for training, and whole images for scoring."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..diagnostics import error
from ..ir.recipe import Preprocessing, Tiles
from . import store
from .datasets import mask_of
from .images import picture_of, pixel_type, pixels_of
from .resizing import fitted, resized
from .samples import UNLABELLED, Entry, Samples
from .threads import in_order
from .transfer import copied_ahead
from .transforms import Transform
from .visits import Visit, visits_of

Scene = tuple[np.ndarray, np.ndarray]  # an image and its mask


def _stacked(scenes: Sequence[Scene]) -> tuple[Tensor, Tensor]:
    images, masks = (torch.from_numpy(np.stack(part)) for part in zip(*scenes, strict=True))
    return images, masks


class Scenes:
    """Whole images, each with its mask at its own size. Samples without masks get unlabelled ones."""

    def __init__(self, samples: Samples, how: Preprocessing, device: torch.device, keeps: bool = True) -> None:
        self.samples, self.how, self.device = samples, how, device
        self.kept: dict[int, Scene] = {}
        pixels = (samples.facts["height"].astype(float) * samples.facts["width"]).sum() if keeps else np.inf
        fits = pixels * (how.input[0] * pixel_type(how).itemsize + 1) <= store.RESIDENT_BYTES
        self.keeps = fits and not isinstance(samples.items[0], Entry)  # a Dataset may augment its images

    def __len__(self) -> int:
        return len(self.samples)

    def scene(self, visit: Visit) -> Scene:
        index, item, masks = visit.sample, visit.item, self.samples.masks
        if index in self.kept:
            return self.kept[index]
        image, target = item.dataset[item.position][:2] if isinstance(item, Entry) else (item, None)
        pixels = pixels_of(picture_of(image), self.how, item)
        if masks is None:
            mask = np.full(pixels.shape[:2], UNLABELLED, np.uint8)
        elif target is not None:
            mask = mask_of(target)
        else:
            mask = masks[index] if isinstance(masks, np.ndarray) else masks[index].read()
        if mask.shape != pixels.shape[:2]:
            raise error("mask", f"image {index} has the size {pixels.shape[:2]}, but its mask has {mask.shape}")
        scene = fitted(pixels, self.how), mask
        if self.keeps:
            self.kept[index] = scene
        return scene

    def batches(
        self, batches: Sequence[Tensor], seeds: Sequence[Tensor] | None = None, transform: Transform | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        return copied_ahead(map(_stacked, self._gathered(batches, seeds, transform)), self.device)

    def _gathered(
        self, batches: Sequence[Tensor], seeds: Sequence[Tensor] | None, transform: Transform | None
    ) -> Iterator[list[Scene]]:
        """In the order given, but cut so that a batch has one size, and no more pixels than was asked for."""
        most_pixels = max(map(len, batches), default=0) * self.how.input[1] * self.how.input[2]
        scenes = in_order(self.scene, chain.from_iterable(visits_of(self.samples, batches, seeds, self.device)))
        for (height, width), alike in groupby(scenes, lambda scene: scene[1].shape):
            while batch := list(islice(alike, max(1, most_pixels // (height * width)))):
                yield batch


class Crops(Scenes):
    """Pieces of the input's size. An epoch has as many of an image as it takes to cover it."""

    def __init__(self, samples: Samples, how: Preprocessing, device: torch.device) -> None:
        super().__init__(samples, how, device)
        rows, columns = how.input[1:]
        shares = np.maximum(samples.facts["height"] / rows, 1) * np.maximum(samples.facts["width"] / columns, 1)
        counts = shares.round().astype(np.int64) if isinstance(how.fit, Tiles) else 1
        self.owners = torch.from_numpy(np.repeat(np.arange(len(samples)), counts))

    def __len__(self) -> int:
        return len(self.owners)

    def _crop(self, visit: Visit) -> Scene:
        (image, mask), size = self.scene(visit), self.how.input[1:]
        if not isinstance(self.how.fit, Tiles):
            return image, resized(mask[..., None], size, "nearest")[..., 0]
        if mask.shape == size:
            return image, mask
        spare = np.subtract(mask.shape, size)
        top, left = np.random.default_rng([visit.seed, 2]).integers(spare.clip(min=0) + 1)
        window = np.s_[top : top + size[0], left : left + size[1]]
        padding = [(0, int(side)) for side in (-spare).clip(min=0)]
        padded = np.pad(image[window], [*padding, (0, 0)], "edge")
        return padded, np.pad(mask[window], padding, constant_values=UNLABELLED)

    def _gathered(
        self, batches: Sequence[Tensor], seeds: Sequence[Tensor] | None, transform: Transform | None
    ) -> Iterator[list[Scene]]:
        def crops(visits: list[Visit]) -> list[Any]:
            if transform:
                return [transform(*self._crop(visit), visit.seed) for visit in visits]
            return list(map(self._crop, visits))

        owners = [self.owners[batch] for batch in batches]
        return in_order(crops, visits_of(self.samples, owners, seeds or batches, self.device))
