"""Holding samples out of the training set, and checking the splits that the user made."""

from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np

from ..diagnostics import closest, error
from ..ir.recipe import Recipe
from .samples import CLASSIFICATION, MULTILABEL, SEGMENTATION, TEST, TRAIN, VALIDATION, DataSet, Samples, listed

TEST_SHARE = 0.2


def only_used(data: DataSet, trained: tuple[str, ...]) -> DataSet:
    """`data` without the splits that are neither trained nor scored on."""
    for name in trained:
        data.split(name)
    splits = {name: own for name, own in data.splits.items() if name in (*trained, VALIDATION, TEST)}
    unused = (f"left out the split {name}, as the recipe's `splits` lacks it" for name in data.splits.keys() - splits)
    return replace(data, splits=splits, warnings=(*data.warnings, *unused))


def _units(samples: Samples) -> list[int]:
    """For each sample, the first of those that it must stay with: its copies and its group, and theirs."""
    parents = list(range(len(samples)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for keys in (samples.facts["digest"], samples.groups):
        firsts: dict[int, int] = {}
        for index, key in enumerate([] if keys is None else keys.tolist()):
            if key and (first := firsts.setdefault(key, index)) != index:
                low, high = sorted((root(first), root(index)))
                parents[high] = low
    return list(map(root, range(len(samples))))


def _drawn(units: list[list[int]], classes: list[list[int]], strata: list[int], share: float) -> list[int]:
    """The first units that give each stratum its share. Every class keeps a sample to train on."""
    sizes = Counter(strata[index] for unit in units for index in unit)
    wanted = {stratum: max(1, round(share * size)) for stratum, size in sizes.items()}
    left = Counter(label for unit in units for index in unit for label in classes[index])
    chosen = []
    for number, unit in enumerate(units):
        if any(wanted[strata[index]] > 0 for index in unit):
            own = Counter(label for index in unit for label in classes[index])
            # A group of many classes must not be taken just because one of them is a little short.
            is_needed = len(unit) == 1 or sum(wanted[stratum] for stratum in {strata[index] for index in unit}) > 0
            if is_needed and all(left[label] > count for label, count in own.items()):
                chosen.append(number)
                left.subtract(own)
                for index in unit:
                    wanted[strata[index]] -= 1
    return chosen


def for_training(data: DataSet, recipe: Recipe, seed: int) -> DataSet:
    """`data`, which is surveyed, with one training split and with the splits that it lacks drawn from that."""
    others = data.splits.keys() - set(recipe.splits)
    shares = {TEST: 0 if TEST in others or VALIDATION in others else TEST_SHARE}
    shares[VALIDATION] = 0 if VALIDATION in others else recipe.validation
    if not any(shares.values()):
        return with_held_out(data, recipe, {})
    train = Samples.joined([data.split(name) for name in recipe.splits])
    firsts, members = _units(train), dict[int, list[int]]()
    for index, first in enumerate(firsts):
        members.setdefault(first, []).append(index)
    order = np.random.default_rng(seed).permutation(len(train)).tolist()
    free, strata = [members[index] for index in order if index in members], train.strata().tolist()
    classes = [[stratum] for stratum in strata]
    if data.task in (MULTILABEL, SEGMENTATION):
        classes = [[-1, *row.nonzero()[0].tolist()] for row in train.labels]
    names, held_out = train.names(data.root), {}
    for split in (split for split, share in shares.items() if share):
        chosen = set(_drawn(free, classes, strata, shares[split]))
        if not chosen:
            message = f"{data.name} has too few images to hold any out, as copies of an image and a group count as one"
            raise error("data", message, hint="each class needs two, or give a test split of your own")
        held_out[split] = [names[index] for index in sorted(index for number in chosen for index in free[number])]
        free = [unit for number, unit in enumerate(free) if number not in chosen]
    return with_held_out(data, recipe, held_out)


def with_held_out(data: DataSet, recipe: Recipe, held_out: dict[str, list[str]]) -> DataSet:
    """The same division again, from the names that a run has stored."""
    splits = {
        name: data.splits[name] for name in (VALIDATION, TEST) if name in data.splits and name not in recipe.splits
    }
    train = Samples.joined([data.split(name) for name in recipe.splits])
    positions = {name: index for index, name in enumerate(train.names(data.root))} if held_out else {}
    for split, names in held_out.items():
        if missing := [name for name in names if name not in positions]:
            raise error("data", f"{data.name} has changed: {missing[0]!r}, of the held-out {split} split, is gone")
        splits[split] = train.take([positions.pop(name) for name in names])
    train = train.take(list(positions.values())) if held_out else train
    splits[TRAIN] = train.some(max(1, round(recipe.subset * len(train))))
    return replace(data, splits=splits, held_out=held_out)


def require_trained_classes(data: DataSet, recipe: Recipe) -> None:
    """A class that only a held-out split has can't be learnt, and is most often another spelling of one that can."""
    if data.task not in (CLASSIFICATION, MULTILABEL, SEGMENTATION):
        return
    counts = {name: samples.counts(len(data.classes)) for name, samples in data.splits.items()}
    trained = np.sum([counts[name] for name in recipe.splits], 0) > 0
    known = [name for name, is_trained in zip(data.classes, trained, strict=True) if is_trained]
    for split, own in counts.items():
        if absent := [data.classes[label] for label in ((own > 0) & ~trained).nonzero()[0]]:
            message = (
                f"the {split} split of {data.name} has classes that training lacks: {listed([*map(repr, absent)])}"
            )
            similar = closest(absent[0], known)
            hint = (
                f"if {absent[0]!r} is {similar!r}, give them one name" if similar else "move some of each to training"
            )
            raise error("data", message, hint=hint)


def content_warnings(data: DataSet) -> list[str]:
    """What the survey found: images that the user's own splits share, and stacks of pages."""
    warnings = []
    for first, second in combinations(sorted(data.splits, key=lambda name: name != TRAIN), 2):
        ours, theirs = (data.splits[name].facts["digest"] for name in (first, second))
        if len(shared := (np.isin(theirs, ours) & (theirs != 0)).nonzero()[0]):
            names = data.splits[second].names(data.root)
            warnings.append(
                f"{len(shared):,} of the {len(theirs):,} samples of {second} are identical to ones of {first},"
                f" which flatters the score: {listed([names[index] for index in shared])}"
            )
    for samples in data.splits.values():
        if len(stacks := (samples.facts["frames"] > 1).nonzero()[0]):
            warnings.append(f"left out all but the first page of {listed(samples.take(stacks).names(data.root))}")
    return warnings
