"""Along one axis of the input: the span that each position of a grid reads."""

from collections.abc import Iterable, Sequence
from math import gcd, lcm
from typing import NamedTuple

from ..ops import AxisMap

# Resizing by odd ratios, again and again, makes patterns longer than any map.
LONGEST_PATTERN = 4096

Interval = tuple[int, int]  # the first input position, and one past the last


class UnknownFieldError(Exception):
    """No pattern describes what these positions read."""


class Pattern(NamedTuple):
    """What the first few positions read, after which all repeats, `shift` further on.

    One interval does for most networks. After upsampling or windows, neighbours differ, and some may read nothing.
    """

    intervals: tuple[Interval | None, ...]
    shift: int

    def at(self, position: int) -> Interval | None:
        repeats, phase = divmod(position, len(self.intervals))
        found = self.intervals[phase]
        return found and (found[0] + repeats * self.shift, found[1] + repeats * self.shift)

    def through(self, axis: AxisMap) -> "Pattern":
        period = len(self.intervals)
        common = gcd(period, axis.inputs)
        count = within_limit(axis.outputs * period // common)

        def outermost(positions: Sequence[int]) -> Sequence[int]:
            # Any position in between repeats one of these, within their span.
            return positions if len(positions) <= 2 * period else [*positions[:period], *positions[-period:]]

        intervals = tuple(hull(map(self.at, outermost(axis.reads(position)))) for position in range(count))
        return Pattern(intervals, self.shift * axis.inputs // common)

    def shortest(self) -> "Pattern":
        count = len(self.intervals)
        for period in range(1, count // 2 + 1):
            if count % period == 0 and self.shift * period % count == 0:
                short = Pattern(self.intervals[:period], self.shift * period // count)
                if all(short.at(position) == found for position, found in enumerate(self.intervals)):
                    return short
        return self


def within_limit(count: int) -> int:
    if count > LONGEST_PATTERN:
        raise UnknownFieldError
    return count


def hull(intervals: Iterable[Interval | None]) -> Interval | None:
    found = list(filter(None, intervals))
    return (min(start for start, _ in found), max(end for _, end in found)) if found else None


def union(patterns: Sequence[Pattern]) -> Pattern:
    count = within_limit(lcm(*(len(pattern.intervals) for pattern in patterns)))
    intervals = tuple(hull(pattern.at(position) for pattern in patterns) for position in range(count))
    return Pattern(intervals, max(pattern.shift * count // len(pattern.intervals) for pattern in patterns))
