"""The samples that an epoch visits, each with a seed for whatever is random in it."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ir.recipe import Recipe, Repeated
from .samples import Entry, Samples

# How a sample may be read. A Dataset may draw from the global generators, or share something such as an open file.
ANY_THREAD, SEEDED, ONE_THREAD = range(3)


class Visit(NamedTuple):
    sample: int
    item: Any
    seed: int


def seed_generators(seed: int) -> None:
    """Those that a Dataset's transforms draw from."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed((seed + 1) % 2**32)  # with PyTorch's seed it would give the same bits


def next_draws() -> tuple[float, ...]:
    """They show whether anything has drawn from those generators since they were seeded."""
    return torch.rand(()).item(), random.random(), np.random.random()


@contextmanager
def replayable() -> Iterator[None]:
    """Make a Dataset's random transforms give the same each time, and leave the caller's generators as they were."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        seed_generators(0)
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])


def _already_read(visit: Visit) -> Visit:
    seed_generators(visit.seed)
    return visit._replace(item=Entry([visit.item.dataset[visit.item.position]], 0))


def visits_of(
    samples: Samples, batches: Sequence[Tensor], seeds: Sequence[Tensor] | None, device: torch.device
) -> Iterator[list[Visit]]:
    """For worker threads to decode. Without `seeds`, each index is its own seed.

    The global generators are shared by all threads, and by dropout on a CPU. So a Dataset that draws from them is read
    here, between two steps. A GPU's steps can't be replayed to the bit anyway, and it would wait for a single reader.
    """
    reading = ANY_THREAD
    if isinstance(samples.items[0], Entry):
        reading = ONE_THREAD if samples.facts is None else samples.facts["reading"].max()
    for batch, own in zip(batches, seeds or batches, strict=True):
        pairs = zip(batch.tolist(), own.tolist(), strict=True)
        visits = [Visit(index, samples.items[index], seed) for index, seed in pairs]
        if reading == ONE_THREAD or (reading == SEEDED and device.type == "cpu"):
            with replayable():
                visits = list(map(_already_read, visits))
        yield visits


def with_repeats(order: np.ndarray, recipe: Recipe, generator: np.random.Generator) -> np.ndarray:
    """An epoch of the same length, in which each of the first samples comes several times in its batch."""
    for step in recipe.augment:
        if isinstance(step, Repeated):
            places = np.arange(len(order))
            # Each batch is shuffled, since an image is mixed with its neighbour.
            shuffled = np.lexsort((generator.random(len(order)), places // recipe.batch))
            order = order[shuffled // step.times]
    return order
