"""What changes from step to step: the rate, and the size of the images."""

from math import cos, pi
from typing import NamedTuple

from ..ir.recipe import Cosine, OneCycle, Progressive, Schedule, Steps


class Timeline(NamedTuple):
    steps_per_epoch: int
    steps: int

    def step_of(self, extent: float) -> int:
        return extent * self.steps_per_epoch if isinstance(extent, int) else round(extent * self.steps)


def rate_factor(schedule: Schedule, step: int, timeline: Timeline) -> float:
    """The share of the optimiser's rate that applies at `step`, which counts from 0."""
    warmup = timeline.step_of(schedule.warmup)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / max(1, timeline.steps - warmup)
    match schedule:
        case Steps():
            return schedule.factor ** sum(step >= timeline.step_of(extent) for extent in schedule.at)
        case Cosine():
            return schedule.final + (1 - schedule.final) * (1 + cos(pi * progress)) / 2
        case OneCycle():
            return schedule.final + (1 - schedule.final) * (1 - progress)
    return 1.0


def early_sizes(resolution: Progressive | None, size: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The height and width of the images in each stage before the last. A whole number gives the shorter side."""
    shares = (side / min(size) if isinstance(side, int) else side for side in (resolution.sides if resolution else ()))
    return [tuple(max(1, round(share * length)) for length in size) for share in shares]


def size_at(resolution: Progressive, size: tuple[int, ...], step: int, timeline: Timeline) -> tuple[int, ...] | None:
    """What the images of `step` are resized to, if they are."""
    stages = zip(early_sizes(resolution, size), resolution.until, strict=True)
    return next((early for early, until in stages if step < timeline.step_of(until)), None)
