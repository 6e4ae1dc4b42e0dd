"""Holding samples out of the training set."""

from dataclasses import replace

import numpy as np

from ..diagnostics import error
from ..ir.recipe import Recipe
from .samples import TEST, TRAIN, VALIDATION, DataSet, Samples

TEST_SHARE = 0.2


def for_training(data: DataSet, recipe: Recipe, seed: int) -> DataSet:
    """`data` with one training split, and with the splits that it lacks drawn from that, class by class."""
    others = {name: samples for name, samples in data.splits.items() if name not in recipe.splits}
    train = Samples.joined([data.split(name) for name in recipe.splits])
    shares = {TEST: 0 if TEST in others or VALIDATION in others else TEST_SHARE}
    shares[VALIDATION] = 0 if VALIDATION in others else recipe.validation
    names, free = train.names(data.root), np.random.default_rng(seed).permutation(len(train))
    held_out = {}
    for split in (split for split, share in shares.items() if share):
        by_class = [free[train.labels[free] == label] for label in np.unique(train.labels[free])]
        # Every class keeps an image to train on, and gives one up if it has two.
        chosen = np.concatenate([own[: min(len(own) - 1, max(1, round(shares[split] * len(own))))] for own in by_class])
        if not len(chosen):
            raise error("data", f"{data.name} has too few images to hold any out: no class has two")
        held_out[split] = [names[index] for index in sorted(chosen)]
        free = free[~np.isin(free, chosen)]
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
