"""Finding what repeats, for the writers that turn unrolled steps back into loops and shared definitions."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple, TypeVar

Row = TypeVar("Row")
LONGEST_BODY = 8


def counter_of(label: str) -> tuple[str, int] | None:
    """`stage` and 2 for stage2."""
    found = re.fullmatch(r"([\w-]*?)(0|[1-9][0-9]{0,8})", label, re.ASCII)
    return (found[1], int(found[2])) if found else None


class Run(NamedTuple):
    """`period` items from `start` on, which come `times` times in a row."""

    start: int
    period: int
    times: int


def runs(keys: Sequence[Hashable], bodies: Mapping[Hashable, Sequence[Hashable]] | None = None) -> Iterator[Run]:
    """Cut `keys` into runs, each with the shortest body that repeats. `bodies`, by their first key, count even once."""
    start = 0
    while start < len(keys):
        periods = (
            period
            for period in range(1, min(LONGEST_BODY, (len(keys) - start) // 2) + 1)
            if keys[start + period] == keys[start]
            and keys[start : start + period] == keys[start + period : start + 2 * period]
        )
        known = bodies.get(keys[start], ()) if bodies else ()
        period = len(known) if known and keys[start : start + len(known)] == known else next(periods, 1)
        end = start + period
        while keys[end : end + period] == keys[start : start + period]:
            end += period
        yield Run(start, period, (end - start) // period)
        start = end


def aligned(sequences: Mapping[Row, Sequence[Hashable]]) -> list[dict[Row, int]]:
    """A short sequence that has each of these within it. For each of its items, the index in those that have it."""
    variants: dict[tuple[Hashable, ...], list[Row]] = {}
    for row, keys in sequences.items():
        variants.setdefault(tuple(keys), []).append(row)
    merged: list[tuple[Hashable, dict[Row, int]]] = []
    for keys, rows in variants.items():
        before, merged = merged, []
        matcher = SequenceMatcher(None, [key for key, _ in before], keys, autojunk=len(keys) > 1000)
        for kind, start, end, first, last in matcher.get_opcodes():
            merged += before[start:end]
            if kind != "equal":
                merged += [(key, {}) for key in keys[first:last]]
            for index in range(first, last):
                merged[index - last][1].update(dict.fromkeys(rows, index))
    return [indices for _, indices in merged]
