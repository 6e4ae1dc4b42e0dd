"""A list of launches over buffers, with the memory of those buffers planned once.

A buffer that both the forward and the backward pass use lies in the *kept* block. One that a single pass uses shares
the workspace with all the others whose lives don't overlap its own. A constant has memory of its own.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import memory, threads
from .jit import flattened, size_of
from .scalars import parts
from .target import current, in_vectors
from .threads import Launch
from .vectors import LINE

# Below this many values for each, waking other workers costs more than it saves.
WORTH_SHARING = 4096
CACHES = 48 * 2**20  # bytes, roughly
# What an address is relative to. The caller's tensors follow.
TABLE, KEPT, WORKSPACE, FIRST_TENSOR = range(4)


class Extent(NamedTuple):
    """Every tensor is seen as rows of channels, a row for each pixel of each image. An axis of 1 broadcasts."""

    images: int
    pixels: int
    channels: int

    @property
    def rows(self) -> int:
        return self.images * self.pixels


@dataclass(eq=False)
class Buffer:
    extent: Extent
    dtype: torch.dtype = torch.float32
    tensor: int | None = None  # which of the caller's tensors it is, if any
    is_constant: bool = False  # the same in every call, so what follows from it alone is computed once
    identity: object = None  # constant buffers with the same one have the same values, in any program
    may_replace: list["Buffer"] = field(default_factory=list)  # those that it can overwrite value by value

    @property
    def size(self) -> int:
        return prod(self.extent) * self.dtype.itemsize


def floats(count: int) -> Buffer:
    return Buffer(Extent(1, 1, count))


def derived(source: Buffer, count: int, how: object) -> Buffer:
    """For floats that follow from `source` alone, in a way that `how` tells from any other."""
    identity = None if source.identity is None else (source.identity, how, count, current())
    return Buffer(Extent(1, 1, count), is_constant=source.is_constant, identity=identity)


@dataclass(frozen=True)
class Within:
    """An address some elements into a buffer."""

    buffer: Buffer
    offset: int


class Scratch:
    """Lays out a worker's own memory for one launch."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, count: int) -> int:
        """The offset of `count` floats. Whole vectors may run a little past them."""
        offset = self.size
        self.size += parts(in_vectors(count + 1) + LINE // 4, LINE // 4) * (LINE // 4)
        return offset


def workers_for(values: int, most: int | None = None) -> int:
    return max(1, min(torch.get_num_threads(), values // WORTH_SHARING, most or values))


class _Step(NamedTuple):
    """A step that PyTorch runs."""

    function: Callable[..., object]
    buffers: Sequence[Buffer | None]


# So that a snapshot's plans for several sizes share its packed weights.
_constants: "weakref.WeakValueDictionary[object, Tensor]" = weakref.WeakValueDictionary()


class Phase:
    def __init__(self) -> None:
        self.constants: list[Tensor] = []  # whose addresses are among the words
        self.words: list[int] = []
        self.addresses: list[tuple[int, Buffer | None]] = []  # the words that are offsets into a buffer, or the table
        self.steps: list[list[Launch] | _Step] = []
        self.lives: dict[Buffer, list[int]] = {}  # the first and last stage that uses each
        self.stage = self.scratch = 0

    def launch(self, kernel: int, job: tuple[Any, ...], workers: int, scratch: Scratch | None = None) -> None:
        """A job holds numbers, buffers, None for a null pointer, and lists, which become tables of their own."""
        if not self.steps or isinstance(self.steps[-1], _Step):
            self.steps.append([])
        launches = self.steps[-1]
        assert isinstance(launches, list)
        launches.append(Launch(kernel, self._encode(job), workers, True))
        self.scratch = max(self.scratch, scratch.size if scratch else 0)

    def call(self, function: Callable[..., object], *buffers: Buffer | None) -> None:
        """Run `function` on these buffers, as tensors of their extents."""
        self.steps.append(_Step(function, buffers))
        for buffer in filter(None, buffers):
            self._use(buffer)

    def next_stage(self) -> None:
        """All the buffers of one stage exist together."""
        self.stage += 1

    def _use(self, buffer: Buffer) -> None:
        self.lives.setdefault(buffer, [self.stage, self.stage])[1] = self.stage

    def _memory_of(self, constant: Buffer) -> Tensor:
        key = constant if constant.identity is None else constant.identity
        if (block := _constants.get(key)) is None:
            block = _constants[key] = memory.for_constant(_padded(constant.size))
        self.constants.append(block)
        return block

    def _encode(self, job: Sequence[Any]) -> int:
        values, start = flattened(tuple(job)), len(self.words)
        self.words += values
        for position, value in enumerate(values, start):
            if type(value) is not int:
                self.words[position] = self._word(value, position)
        return 8 * start

    def _word(self, value: Any, position: int) -> int:
        if isinstance(value, list):
            self.addresses.append((position, None))
            return self._encode(value)
        if not isinstance(value, Buffer | Within):
            return int(value or 0)
        buffer, offset = (value, 0) if isinstance(value, Buffer) else (value.buffer, value.offset)
        if buffer.is_constant and buffer.tensor is None:
            return self._memory_of(buffer).data_ptr() + offset * buffer.dtype.itemsize
        self.addresses.append((position, buffer))
        self._use(buffer)
        return offset * buffer.dtype.itemsize


def _padded(size: int) -> int:
    """With room for a last whole vector of float64."""
    return (parts(size, LINE) + 2) * LINE


def _plan(lives: dict[Buffer, list[int]], trains: bool) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the size of all.

    In training, a buffer that fits in the caches shares memory only with others of its own size. Workers then cut it up
    as they did the last one, and don't have to take its lines from each other. Inference gains more by using less.
    """
    groups: dict[object, dict[Buffer, list[int]]] = {}
    room = CACHES if trains else 0
    for buffer in sorted(lives, key=lambda buffer: buffer.size):
        if buffer.size not in groups and 2 * buffer.size < room:
            groups[buffer.size], room = {}, room - 2 * buffer.size
    for buffer, life in lives.items():
        groups.setdefault(buffer.size if buffer.size in groups else None, {})[buffer] = life
    offsets: dict[Buffer, int] = {}
    size = 0
    for group in groups.values():
        own, length = _first_fit(group)
        offsets |= {buffer: size + offset for buffer, offset in own.items()}
        size += length
    return offsets, size


def _first_fit(lives: dict[Buffer, list[int]]) -> tuple[dict[Buffer, int], int]:
    offsets: dict[Buffer, int] = {}
    alive: list[Buffer] = []
    size = 0
    for buffer, (first, _) in lives.items():
        alive = [other for other in alive if lives[other][1] >= first]
        dying = (old for old in buffer.may_replace if old in alive and lives[old][1] == first)
        if replaced := next((old for old in dying if old.size == buffer.size and old.dtype is buffer.dtype), None):
            alive.remove(replaced)
            offset = offsets[replaced]
        else:
            offset = 0
            for other in sorted(alive, key=offsets.__getitem__):
                if offset + _padded(buffer.size) <= offsets[other]:
                    break
                offset = offsets[other] + _padded(other.size)
        offsets[buffer] = offset
        alive.append(buffer)
        size = max(size, offset + _padded(buffer.size))
    return offsets, size


class Runnable:
    """A phase with every offset settled. Any number of threads may run it at once."""

    def __init__(self, phase: Phase, kept: dict[Buffer, int], trains: bool) -> None:
        own = {buffer: life for buffer, life in phase.lives.items() if buffer.tensor is None and buffer not in kept}
        offsets, self.scratch_at = _plan(own, trains)
        self.places = {buffer: (KEPT, offset) for buffer, offset in kept.items()}
        self.places |= {buffer: (WORKSPACE, offset) for buffer, offset in offsets.items()}
        self.places |= {
            buffer: (FIRST_TENSOR + buffer.tensor, 0) for buffer in phase.lives if buffer.tensor is not None
        }
        self.tensors = sorted({buffer.tensor for buffer in phase.lives if buffer.tensor is not None})
        self.constants, self.scratch_each, self.threads = phase.constants, phase.scratch, 1
        self.steps: list[tuple[int, int] | _Step] = []
        for step in phase.steps:
            self.steps.append(step if isinstance(step, _Step) else self._listed(phase, step))
        self.table = np.array(phase.words, dtype=np.int64)
        self.positions = np.array([position for position, _ in phase.addresses], dtype=np.intp)
        places = [(TABLE, 0) if buffer is None else self.places[buffer] for _, buffer in phase.addresses]
        self.table[self.positions] += np.array([offset for _, offset in places], dtype=np.int64)
        order = {FIRST_TENSOR + tensor: index for index, tensor in enumerate(self.tensors, FIRST_TENSOR)}
        self.bases = np.array([order.get(base, base) for base, _ in places], dtype=np.intp)

    def _listed(self, phase: Phase, launches: list[Launch]) -> tuple[int, int]:
        start = len(phase.words)
        for launch, following in zip(launches, [*launches[1:], None], strict=True):
            waits = following is not None and max(launch.workers, following.workers) > 1
            phase.addresses.append((len(phase.words) + Launch._fields.index("job"), None))
            phase.words += launch._replace(waits=waits)
            if launch.workers > 1:
                # All of them or one: OpenMP would end and restart threads whenever their number changed.
                self.threads = torch.get_num_threads()
        return 8 * start, (len(phase.words) - start) // size_of(Launch)

    def __call__(self, tensors: Sequence[Any], kept: Tensor | None = None) -> None:
        """Each tensor that the phase uses must be dense, with the extent and type of its buffer."""
        workspace = memory.workspace(self.scratch_at + 4 * self.threads * self.scratch_each + LINE)
        table = self.table.copy()
        start, scratch = table.ctypes.data, workspace.data_ptr() + self.scratch_at
        bases = [start, 0 if kept is None else kept.data_ptr(), workspace.data_ptr()]
        bases += [tensors[index].data_ptr() for index in self.tensors]
        table[self.positions] += np.array(bases, dtype=np.int64)[self.bases]
        for step in self.steps:
            if isinstance(step, _Step):
                blocks = [None, kept, workspace, *tensors]
                step.function(*(buffer and self._tensor(buffer, blocks) for buffer in step.buffers))
            else:
                threads.run(start + step[0], step[1], scratch, self.scratch_each, self.threads)

    def _tensor(self, buffer: Buffer, blocks: list[Any]) -> Tensor:
        base, offset = self.places[buffer]
        block, count = blocks[base].detach(), prod(buffer.extent)
        if base >= FIRST_TENSOR:
            return block.as_strided((count,), (1,)).view(buffer.extent)
        # A tensor of its own, which is not tied to the inference mode in which the block was made.
        own = torch.empty(0, dtype=buffer.dtype, device="cpu")
        return own.set_(block.untyped_storage(), offset // buffer.dtype.itemsize, (count,), (1,)).view(buffer.extent)


class Program:
    """`setup` runs once, for what is constant."""

    def __init__(self) -> None:
        self.setup, self.forward, self.backward = Phase(), Phase(), Phase()
        self.phase = self.forward

    def phase_for(self, result: Buffer) -> Phase:
        return self.setup if result.is_constant else self.phase

    def finish(self) -> tuple[list[Runnable], int]:
        """The three phases, and the size of the kept block."""
        phases = self.setup, self.forward, self.backward
        seen: set[Buffer] = set()
        kept: dict[Buffer, int] = {}
        size = 0
        for phase in phases:
            for buffer in phase.lives:
                if buffer in seen and buffer.tensor is None and buffer not in kept:
                    kept[buffer], size = size, size + _padded(buffer.size)
                seen.add(buffer)
        return [Runnable(phase, kept, trains=bool(self.backward.steps)) for phase in phases], size
