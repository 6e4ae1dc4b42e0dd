"""Decoded images by the batch: from one tensor on the device if they fit, else streamed by worker threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..ir.recipe import Fit
from .images import Header, decode, header_of
from .samples import Entry, Samples
from .transfer import copied_ahead

T = TypeVar("T")

RESIDENT_BYTES = 2 * 2**30
# Files beyond this are decoded as the first epoch goes, so that training needn't wait for them.
EAGER_FILE_BYTES = 2**29
WORKERS = min(16, os.cpu_count() or 1)
STATISTICS_SAMPLE = 1000
CHUNK = 256


def in_order(work: Callable[[Any], T], tasks: Iterable[Any]) -> Iterator[T]:
    """`map` on worker threads, only a few tasks ahead. Pillow lets go of the GIL while it decodes."""
    with ThreadPoolExecutor(WORKERS) as pool:
        pending: deque[Any] = deque()
        for task in tasks:
            pending.append(pool.submit(work, task))
            if len(pending) > WORKERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def survey(splits: Iterable[Samples]) -> set[Header]:
    """The shapes of the images. It reads every file's header, and raises on a broken one."""
    found: set[Header] = set()
    for samples in splits:
        items = samples.items if isinstance(samples.items[0], Path) else samples.items[:CHUNK]
        found.update(map(header_of, items))
    return found


class Store:
    def __init__(
        self, samples: Samples, shape: tuple[int, int, int], fit: Fit, device: torch.device, keeps: bool = True
    ) -> None:
        """Without `keeps`, the images will be read only once, so none are held."""
        self.samples, self.shape, self.fit, self.device = samples, shape, fit, device
        self.labels = torch.from_numpy(samples.labels).long().to(device)
        self.images: Tensor | None = None
        self.missing = torch.ones(len(samples), dtype=torch.bool)
        items, (channels, height, width) = samples.items, shape
        room = torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else RESIDENT_BYTES
        if (
            isinstance(items, np.ndarray)
            and items.shape[1:] == (height, width, channels)
            and getattr(fit, "fraction", 1) == 1
        ):
            self.images = torch.from_numpy(items).to(device if items.nbytes <= room else "cpu")
            self.missing[:] = False
        # A Dataset may augment its images, so they are never kept.
        elif keeps and not isinstance(items[0], Entry) and len(items) * channels * height * width <= room:
            self.images = torch.empty((len(items), height, width, channels), dtype=torch.uint8, device=device)
            if isinstance(items, np.ndarray) or sum(path.stat().st_size for path in items) <= EAGER_FILE_BYTES:
                deque(self.batches(torch.arange(len(items)).split(CHUNK)), maxlen=0)

    def __len__(self) -> int:
        return len(self.samples)

    def _decoded(self, indices: Tensor) -> Tensor:
        items = self.samples.items
        return torch.from_numpy(np.stack([decode(items[index], self.shape, self.fit) for index in indices.tolist()]))

    def batches(self, batches: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The images, as (image, row, column, channel), and the labels at each tensor of indices."""
        if not batches:
            return
        # One copy for all, since each copy to a GPU waits for the work before it.
        on_device = torch.cat(list(batches)).to(self.device).split([len(batch) for batch in batches])
        if self.images is not None and not self.missing[torch.cat(list(batches))].any():
            held = self.images
            if held.is_cpu:
                gathered = copied_ahead((held[batch] for batch in batches), self.device)
            else:
                gathered = (held[indices] for indices in on_device)
            yield from zip(gathered, (self.labels[indices] for indices in on_device), strict=True)
            return
        decoded = copied_ahead(in_order(self._decoded, batches), self.device)
        for batch, indices, images in zip(batches, on_device, decoded, strict=True):
            if self.images is not None:
                self.images[indices] = images
                self.missing[batch] = False
            yield images, self.labels[indices]

    def statistics(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and standard deviation, with uint8 scaled to 1; of an even sample if streamed."""
        count = min(len(self), STATISTICS_SAMPLE) if self.missing.any() else len(self)
        sums, values = torch.zeros(2, self.shape[0], dtype=torch.float64), 0
        indices = torch.arange(count) * len(self) // count
        for images, _ in self.batches(indices.split(max(1, 2**20 // (self.shape[1] * self.shape[2])))):
            rows = (images / 255 if images.dtype == torch.uint8 else images).flatten(0, 1)
            sums += torch.stack([rows.sum(0), rows.square().sum(0)]).cpu().double().sum(1)
            values += rows.shape[0] * rows.shape[1]
        mean, mean_square = sums / values
        return mean.tolist(), (mean_square - mean.square()).clamp(min=1e-6).sqrt().tolist()
