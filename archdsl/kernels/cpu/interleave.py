"""Turns images that lie colour by colour into rows of channels, which PyTorch does slowly for so few."""

from typing import NamedTuple

from .jit import Count, Floats, Kernel, Worker
from .program import Buffer, Phase, workers_for
from .scalars import least, loop, most, parts

MOST_CHANNELS = 4


class _Job(NamedTuple):
    planes: Floats
    rows: Floats
    images: Count
    pixels: Count


@Kernel
def _interleave(job: _Job, worker: Worker, *, channels: int) -> None:
    first, last = worker.share(job.images * job.pixels)
    for image in loop(first // job.pixels, parts(last, job.pixels)):
        start = image * job.pixels
        planes, rows = job.planes + start * channels, job.rows + start * channels
        for pixel in loop(most(first - start, 0), least(last - start, job.pixels)):
            for channel in range(channels):
                rows[pixel * channels + channel] = planes[channel * job.pixels + pixel]


def interleave(phase: Phase, planes: Buffer, rows: Buffer) -> None:
    images, pixels, channels = rows.extent
    phase.launch(_interleave(channels=channels), _Job(planes, rows, images, pixels), workers_for(images * pixels))
