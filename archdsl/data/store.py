"""Decoded images by the batch: from one tensor on the device if they fit, else streamed by worker threads."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..ir.recipe import Preprocessing
from .images import decode, decode_whole, pixel_type
from .samples import Entry, Samples
from .threads import CHUNK, in_order
from .transfer import copied_ahead
from .transforms import Transform
from .visits import Visit, visits_of

RESIDENT_BYTES = 2 * 2**30
# Files beyond this are decoded as the first epoch goes, so that training needn't wait for them.
EAGER_FILE_BYTES = 2**29
STATISTICS_SAMPLE = 1000


class Batches(Protocol):
    """What the trainer needs of a split."""

    samples: Samples

    def __len__(self) -> int: ...

    def batches(
        self, batches: Sequence[Tensor], seeds: Sequence[Tensor] | None = None, transform: Transform | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """The inputs and the targets at each tensor of indices. `seeds` decide whatever is random in each."""


class Store:
    def __init__(self, samples: Samples, how: Preprocessing, device: torch.device, keeps: bool = True) -> None:
        """Without `keeps`, no tensor of them is made, as they will be read only once, or through a transform."""
        self.samples, self.how, self.device = samples, how, device
        labels = torch.from_numpy(samples.labels)
        self.labels = (labels.long() if labels.dim() == 1 else labels.float()).to(device)
        self.images: Tensor | None = None
        self.missing = torch.ones(len(samples), dtype=torch.bool)
        self.sources: dict[int, np.ndarray] = {}  # what a transform starts from, as many as there is room for
        self.source_bytes = 0
        items, (channels, height, width), dtype = samples.items, how.input, pixel_type(how)
        room = torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else RESIDENT_BYTES
        is_array = isinstance(items, np.ndarray) and not how.range
        if is_array and items.shape[1:] == (height, width, channels) and getattr(how.fit, "fraction", 1) == 1:
            self.images = torch.from_numpy(items).to(device if items.nbytes <= room else "cpu")
            self.missing[:] = False
        # A Dataset may augment its images, so they are never kept.
        elif keeps and not isinstance(items[0], Entry) and len(items) * np.prod(how.input) * dtype.itemsize <= room:
            self.images = torch.empty((len(items), height, width, channels), dtype=dtype, device=device)
            if isinstance(items, np.ndarray) or sum(path.stat().st_size for path in items) <= EAGER_FILE_BYTES:
                deque(self.batches(torch.arange(len(items)).split(CHUNK)), maxlen=0)

    def __len__(self) -> int:
        return len(self.samples)

    def _source(self, visit: Visit, least_side: int | None) -> np.ndarray:
        if visit.sample in self.sources:
            return self.sources[visit.sample]
        pixels = decode_whole(visit.item, self.how, least_side) if least_side else decode(visit.item, self.how)
        if not isinstance(visit.item, Entry) and self.source_bytes + pixels.nbytes <= RESIDENT_BYTES:
            self.sources[visit.sample] = pixels
            self.source_bytes += pixels.nbytes
        return pixels

    def _decoded(self, transform: Transform | None, visits: list[Visit]) -> Tensor:
        if transform:
            images = [transform(self._source(visit, transform.least_side), None, visit.seed)[0] for visit in visits]
        else:
            images = [decode(visit.item, self.how) for visit in visits]
        return torch.from_numpy(np.stack(images))

    def batches(
        self, batches: Sequence[Tensor], seeds: Sequence[Tensor] | None = None, transform: Transform | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The images, as (image, row, column, channel), and the labels at each tensor of indices."""
        if not batches:
            return
        # One copy for all, since each copy to a GPU waits for the work before it.
        on_device = torch.cat(list(batches)).to(self.device).split([len(batch) for batch in batches])
        held = None if transform else self.images
        if held is not None and not self.missing[torch.cat(list(batches))].any():
            if held.is_cpu:
                gathered = copied_ahead((held[batch] for batch in batches), self.device)
            else:
                gathered = (held[indices] for indices in on_device)
            yield from zip(gathered, (self.labels[indices] for indices in on_device), strict=True)
            return
        visits = visits_of(self.samples, batches, seeds, self.device)
        decoded = copied_ahead(in_order(partial(self._decoded, transform), visits), self.device)
        for batch, indices, images in zip(batches, on_device, decoded, strict=True):
            if held is not None:
                held[indices] = images
                self.missing[batch] = False
            yield images, self.labels[indices]


def statistics(store: Batches, how: Preprocessing) -> tuple[list[float], list[float]]:
    """Each channel's mean and standard deviation, with uint8 scaled to 1; of an even sample if streamed."""
    is_resident = isinstance(store, Store) and not store.missing.any()
    count = len(store) if is_resident else min(len(store), STATISTICS_SAMPLE)
    sums, values, origin = torch.zeros(2, how.input[0], dtype=torch.float64), 0, None
    indices = torch.arange(count) * len(store) // count
    for images, _ in store.batches(indices.split(max(1, 2**20 // (how.input[1] * how.input[2])))):
        rows = (images / 255 if images.dtype == torch.uint8 else images).flatten(0, 1)
        # Measured from near the mean, a narrow band of large values keeps its variance in float32.
        origin = rows.mean((0, 1)) if origin is None else origin
        rows = rows - origin
        sums += torch.stack([rows.sum(0), rows.square().sum(0)]).cpu().double().sum(1)
        values += rows.shape[0] * rows.shape[1]
    assert origin is not None
    offset, mean_square = sums / values
    mean, std = origin.cpu() + offset, (mean_square - offset.square()).clamp(min=0).sqrt()
    # A channel with one value has nothing to scale.
    return mean.tolist(), torch.where(std > 1e-6 * mean.abs(), std, 1.0).tolist()
