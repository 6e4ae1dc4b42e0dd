"""Where a tensor keeps the input's positions, however it has been reshaped.

The index along each axis is written in digits, most significant first. Cutting 56 rows into windows of 7 gives the
digits 8 and 7, which may then move to different axes. The digits of one input axis, read in the tensor's order, count
through that axis's pattern. An op that mixes along an axis uses up the digits in it.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, pairwise, product
from math import prod
from operator import mul
from typing import NamedTuple

from ..ops import AxisMap
from .patterns import Interval, Pattern, UnknownFieldError, hull, union, within_limit

# In place of an axis of the input: a digit that all positions share, and one that holds them in no known order.
PLAIN, SCRAMBLED = -1, -2


class Digit(NamedTuple):
    length: int
    source: int  # the input's spatial axis that it counts along


Layout = tuple[tuple[Digit, ...], ...]  # the digits of each axis
Place = tuple[int, int]  # of a digit: its axis, and how many entries of that axis one of its steps passes


def _tidy(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """With neighbours of one source joined."""
    tidy: list[Digit] = []
    for length, source in digits:
        if tidy and tidy[-1].source == source:
            tidy[-1] = Digit(tidy[-1].length * length, source)
        elif length > 1 or source != PLAIN:
            tidy.append(Digit(length, source))
    return tuple(tidy)


def _ends(lengths: Iterable[int]) -> list[int]:
    return list(accumulate(lengths, mul, initial=1))


def _cut(digits: Sequence[Digit], ends: Iterable[int]) -> list[Digit]:
    """The same digits, split so that a leading run of them multiplies to each of `ends`."""
    own = _ends(digit.length for digit in digits)
    pieces = []
    for (start, stop), digit in zip(pairwise(own), digits, strict=True):
        marks = [start, *sorted({end for end in ends if start < end < stop}), stop]
        if any(after % before for before, after in pairwise(marks)):
            raise UnknownFieldError
        pieces += [Digit(after // before, digit.source) for before, after in pairwise(marks)]
    return pieces


def _places(layout: Layout, source: int) -> dict[Place, int]:
    """The lengths of the digits of one source, in order."""
    return {
        (axis, prod(later.length for later in digits[index + 1 :])): digit.length
        for axis, digits in enumerate(layout)
        for index, digit in enumerate(digits)
        if digit.source == source and digit.length > 1
    }


def _recounted(pattern: Pattern, old: Mapping[Place, int], new: Mapping[Place, int]) -> Pattern:
    """`pattern`, counted by other digits. A position reads all that differs from it only in digits that have gone."""
    if list(old.items()) == list(new.items()):
        return pattern
    count = prod(old.values())
    shift, left_over = divmod(pattern.shift * count, len(pattern.intervals))
    if not new:
        ends = range(min(count, len(pattern.intervals)))
        return Pattern((hull(pattern.at(at) for end in ends for at in (end, count - 1 - end)),), shift)
    if left_over:
        raise UnknownFieldError
    shared = [place for place in new if place in old]

    def keys(digits: Mapping[Place, int]) -> list[tuple[int, ...]]:
        within_limit(prod(digits.values()))
        kept = list(map(list(digits).index, shared))
        return [tuple(values[index] for index in kept) for values in product(*map(range, digits.values()))]

    read: dict[tuple[int, ...], Interval | None] = {}
    for position, key in enumerate(keys(old)):
        read[key] = hull([read.get(key), pattern.at(position)])
    return Pattern(tuple(read[key] for key in keys(new)), shift).shortest()


class Positions(NamedTuple):
    layout: Layout
    patterns: tuple[Pattern, ...] | None  # one for each spatial axis of the input; None if they can't be derived

    @classmethod
    def of_input(cls, channels: int, *size: int) -> "Positions":
        layout = (_tidy([Digit(channels, PLAIN)]), *((Digit(length, axis),) for axis, length in enumerate(size)))
        return cls(layout, (Pattern(((0, 1),), 1),) * len(size))

    def sources(self, axes: Iterable[int] | None = None) -> list[int]:
        """The input's axes that are counted along these axes, or along any."""
        chosen = self.layout if axes is None else [self.layout[axis] for axis in axes]
        return list(dict.fromkeys(digit.source for digits in chosen for digit in digits if digit.source != PLAIN))

    def scrambled(self, dims: Sequence[int], axes: Iterable[int] | None = None) -> "Positions":
        """A tensor of `dims`, whose positions lie somewhere along `axes`, or along any."""
        chosen = set(range(len(dims)) if axes is None else axes)
        return Positions(
            tuple(_tidy([Digit(dim, SCRAMBLED if axis in chosen else PLAIN)]) for axis, dim in enumerate(dims)), None
        )

    def reshaped(self, dims: Sequence[int]) -> "Positions":
        ends = _ends(dims)
        pending = _cut(_tidy(chain.from_iterable(self.layout)), ends)[::-1]
        layout = []
        for dim in dims:
            digits: list[Digit] = []
            # A digit of length 1 takes an axis of that length if it comes to one, and else goes.
            if dim == 1 and pending and pending[-1].length == 1:
                digits.append(pending.pop())
            while prod(digit.length for digit in digits) < dim:
                digits.append(pending.pop())
            layout.append(_tidy(digit for digit in digits if digit.length > 1 or dim == 1))
        return Positions(tuple(layout), self.patterns)

    def moved(self, targets: Sequence[int | None], dims: Sequence[int]) -> "Positions":
        """In a tensor of `dims`, where each axis has become its target, or has been mixed if that is None."""
        arrived = {target: axis for axis, target in enumerate(targets) if target is not None}
        kept = {target: axis for target, axis in arrived.items() if self._length(axis) == dims[target]}
        if any(self._length(axis) > 1 and self.sources([axis]) for axis in {*arrived.values()} - {*kept.values()}):
            raise UnknownFieldError
        layout = tuple(
            self.layout[kept[axis]] if axis in kept else _tidy([Digit(dim, PLAIN)]) for axis, dim in enumerate(dims)
        )

        def recounted(source: int, pattern: Pattern) -> Pattern:
            new = {(kept[axis], step): length for (axis, step), length in _places(layout, source).items()}
            return _recounted(pattern, _places(self.layout, source), new)

        return Positions(layout, self.patterns and tuple(map(recounted, range(len(self.patterns)), self.patterns)))

    def _length(self, axis: int) -> int:
        return prod(digit.length for digit in self.layout[axis])

    def whole(self, axis: int) -> "Positions":
        """With `axis` as one digit, if it holds all the digits of one source and none of another."""
        sources = self.sources([axis])
        if len(self.layout[axis]) == 1 or len(sources) != 1 or not self.is_alone(axis):
            return self
        source = sources[0]
        filled = (*self.layout[:axis], tuple(Digit(length, source) for length, _ in self.layout[axis]))
        layout = (*self.layout[:axis], _tidy(filled[axis]), *self.layout[axis + 1 :])
        if not self.patterns or source == SCRAMBLED:
            return Positions(layout, None)
        pattern = _recounted(self.patterns[source], _places(self.layout, source), _places(filled, source))
        return Positions(layout, (*self.patterns[:source], pattern, *self.patterns[source + 1 :]))

    def is_alone(self, axis: int) -> bool:
        """Whether this axis counts along one axis of the input, and no other axis does."""
        sources = self.sources([axis])
        others = (other for other in range(len(self.layout)) if other != axis)
        return len(sources) == 1 and sources[0] not in self.sources(others)

    def slid(self, axis: int, reads: AxisMap, length: int) -> "Positions":
        """After an op that reads like this along `axis`, and leaves it `length` long."""
        if reads.outputs == reads.inputs == 1 and list(reads.reads(0)) == [0] and length == self._length(axis):
            return self
        layout, patterns = self.whole(axis)
        source = next(iter(self.sources([axis])), PLAIN)
        if source != PLAIN and patterns and self.is_alone(axis):
            patterns = (*patterns[:source], patterns[source].through(reads), *patterns[source + 1 :])
        elif source != PLAIN:
            source, patterns = SCRAMBLED, None
        return Positions((*layout[:axis], _tidy([Digit(length, source)]), *layout[axis + 1 :]), patterns)

    def picked(self, axis: int, index: int) -> "Positions":
        """With only one entry of `axis` left."""
        layout = (*self.layout[:axis], (), *self.layout[axis + 1 :])
        if not self.patterns:
            return Positions(layout, None)
        patterns = list(self.patterns)
        for source in self.sources([axis]):
            old, pattern = _places(self.layout, source), patterns[source]
            choices = [[index // step % length] if at == axis else range(length) for (at, step), length in old.items()]
            steps = _ends(reversed(old.values()))[-2::-1]
            within_limit(prod(map(len, choices)))
            intervals = tuple(pattern.at(sum(map(mul, values, steps))) for values in product(*choices))
            patterns[source] = Pattern(
                intervals, pattern.shift * prod(old.values()) // len(pattern.intervals)
            ).shortest()
        return Positions(layout, tuple(patterns))


def joined(parts: Sequence[Positions]) -> Positions:
    """Of a tensor each of whose values reads the value in the same place of every part."""
    layout, cut = parts[0].layout, [part.layout for part in parts]
    if any(part.layout != layout for part in parts):
        axes = [_common(digits) for digits in zip(*cut, strict=True)]
        layout, cut = tuple(common for common, _ in axes), list(zip(*(own for _, own in axes), strict=True))
    every = [part.patterns for part in parts if part.patterns]
    if len(every) < len(parts):
        return Positions(tuple(map(_tidy, layout)), None)

    def pattern(source: int) -> Pattern:
        new = _places(layout, source)
        return union([_recounted(own[source], _places(old, source), new) for own, old in zip(every, cut, strict=True)])

    return Positions(tuple(map(_tidy, layout)), tuple(map(pattern, range(len(every[0])))))


def _common(versions: Sequence[tuple[Digit, ...]]) -> tuple[tuple[Digit, ...], list[tuple[Digit, ...]]]:
    """The digits of one axis that tell apart whatever any version does, and each version cut to match."""
    if all(digit.length == 1 for digits in versions for digit in digits):
        return max(versions, key=len), list(versions)
    ends = {end for digits in versions for end in _ends(digit.length for digit in digits)}
    cut = [tuple(_cut([digit for digit in digits if digit.length > 1], ends)) for digits in versions]
    common = []
    for column in zip(*cut, strict=True):
        sources = {digit.source for digit in column} - {PLAIN}
        if len(sources) > 1:
            raise UnknownFieldError
        common.append(Digit(column[0].length, sources.pop() if sources else PLAIN))
    return tuple(common), cut
