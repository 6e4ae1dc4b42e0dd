"""What the trainer, `eval`, `predict` and `report` ask of a task."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from math import isfinite
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..data.augment import Batch
from ..data.samples import Samples
from ..data.store import Batches, Store
from ..diagnostics import error, suggest
from ..ir import MAIN, dims_text
from ..ir.recipe import Bce, Mixing, Preprocessing, Recipe
from ..runs.record import Outputs, Settings
from .endings import as_scores, named_outputs

Forward = Callable[..., Any]
LossFunction = Callable[[Any, Any], Tensor]
Observed = Mapping[str, np.ndarray]
LOSS, CONFUSION = "loss", "confusion"  # the second is summed over samples, and all else is kept for each


class Figures(NamedTuple):
    overall: dict[str, float]
    per_class: dict[str, np.ndarray]
    confusion: np.ndarray | None = None  # rows of true classes, of predicted ones, and of how often


class Scores(NamedTuple):
    """How a model did on a split. None stands for a figure that isn't defined, or isn't finite."""

    metrics: dict[str, float | None]
    per_class: dict[str, dict[str, float | None]]
    confusion: np.ndarray | None
    observed: Observed

    @property
    def samples(self) -> int:
        return len(self.observed[LOSS])


class Task:
    name: ClassVar[str]
    noun: ClassVar[str]  # what its outputs stand for
    known_losses: ClassVar[tuple[type, ...]]  # the first is the default
    chosen_by: ClassVar[str] = LOSS  # the metric that picks the best epoch
    tallied: ClassVar[str | None] = None  # the metric that `tally` gives, of the training batches
    can_balance: ClassVar[bool] = False
    unsuited: ClassVar[tuple[str, ...]] = ()  # settings of a recipe that it can't follow

    def __init__(
        self,
        settings: Settings,
        outputs: Outputs,
        device: torch.device,
        side_weights: Mapping[str, float] | None = None,
        function: LossFunction | None = None,
    ) -> None:
        """`function` replaces the task's loss in training."""
        self.settings, self.recipe, self.classes, self.outputs = settings, settings.recipe, settings.classes, outputs
        self.device, self.side_weights, self.function = device, side_weights or {}, function
        self.loss: Any = self.recipe.loss or (self.known_losses[0]() if self.known_losses else None)
        self.weights = torch.tensor(outputs.class_weights, device=device) if outputs.class_weights else None
        self.runs_foreign_code = settings.has_own_module or settings.has_own_loss

    def title(self) -> str:
        return f"{self.name}, {len(self.classes)} {self.noun}"

    # Before training

    @classmethod
    def adapted(cls, recipe: Recipe, bundled: Collection[str], has_function: bool) -> dict[str, Any]:
        """Other values for settings that the user didn't choose: those in `bundled`, and those that nobody set."""
        changes: dict[str, Any] = {name: Recipe.model_fields[name].default for name in cls.unsuited if name in bundled}
        if has_function and "class_weights" in bundled:
            changes["class_weights"] = "equal"
        if has_function and "augment" in bundled:
            changes["augment"] = tuple(step for step in recipe.augment if not isinstance(step, Mixing))
        return changes

    @classmethod
    def check_recipe(cls, recipe: Recipe, has_function: bool) -> None:
        names = [loss().kind for loss in cls.known_losses]
        if recipe.loss and not has_function and recipe.loss.kind not in names:
            raise error("recipe", f"{cls.name} has no loss {recipe.loss.kind}", hint=f"use {', '.join(names)}")
        if isinstance(recipe.loss, Bce) and recipe.loss.threshold is not None and not cls.can_balance:
            raise error("recipe", f"bce's threshold needs classes or tags for whole images, and this is {cls.name}")
        if unsuited := [name for name in cls.unsuited if getattr(recipe, name)]:
            raise error("recipe", f"{unsuited[0]} doesn't suit {cls.name}")
        if recipe.sampling == "balanced" and not cls.can_balance:
            raise error("recipe", f"balanced sampling needs classes or tags for whole images, and this is {cls.name}")
        if recipe.sampling == "balanced" and recipe.class_weights != "equal":
            raise error("recipe", "balanced sampling and class weights would each even out the classes", hint="use one")
        if has_function and (recipe.class_weights != "equal" or any(isinstance(s, Mixing) for s in recipe.augment)):
            raise error(
                "recipe", "class_weights, mixup and cutmix are part of the loss, which the given function replaces"
            )

    @classmethod
    def check_output(cls, shape: tuple[int, ...], inputs: tuple[int, ...], classes: int, data: str) -> None:
        if not cls.fits(shape, inputs, classes):
            message = f"{data} has {classes} {cls.noun} for {cls.name}, but the network's output is {dims_text(shape)}"
            raise error("task", message, hint=cls.output_hint(shape))

    @classmethod
    def fits(cls, shape: tuple[int, ...], inputs: tuple[int, ...], classes: int) -> bool:
        return shape == (classes,) or (classes == 1 and not shape)

    @classmethod
    def output_hint(cls, shape: tuple[int, ...]) -> str:
        if len(shape) == 3 and max(shape[1:]) > 1:
            return "a network that gives maps needs masks (try --data shape-masks), or a Dataset and a loss in Python"
        return "give the network a parameter `classes`, and end it with linear(classes)"

    @classmethod
    def measure(cls, settings: Settings, train: Samples, endings: dict[str, str]) -> Outputs:
        """What the loss needs to know of the network and the training labels."""
        chosen, classes = settings.recipe.class_weights, settings.classes
        if chosen == "equal":
            return Outputs(endings=endings)
        if isinstance(chosen, dict):
            if unknown := [name for name in chosen if name not in classes]:
                message = f"class_weights names {unknown[0]!r}, which is not in the data"
                raise error("recipe", message, hint=suggest(unknown[0], classes))
            return Outputs(endings=endings, class_weights=tuple(chosen.get(name, 1.0) for name in classes))
        weights = cls.balancing_weights(train.counts(len(classes)), len(train), 1 if chosen == "balanced" else 0.5)
        return Outputs(endings=endings, class_weights=tuple(weights.tolist()))

    @classmethod
    def balancing_weights(cls, counts: np.ndarray, samples: int, power: float) -> np.ndarray:
        """Scaled so that the mean over the training labels is 1, which keeps the loss at its usual size."""
        weights = counts.clip(min=1).astype(float) ** -power
        return weights * counts.sum() / (weights @ counts)

    def store(self, samples: Samples, how: Preprocessing | None, trains: bool = False, keeps: bool = True) -> Batches:
        assert how
        return Store(samples, how, self.device, keeps)

    # In training. A CUDA graph must be able to hold `training_loss`.

    def order(self, store: Batches, random: np.random.Generator) -> np.ndarray:
        """The samples of one epoch."""
        if self.recipe.sampling == "shuffle":
            return random.permutation(len(store))
        chances = self.rarity(store.samples)
        return random.choice(len(store), len(store), p=chances / chances.sum())

    def rarity(self, samples: Samples) -> np.ndarray:
        raise NotImplementedError

    def scores(self, outputs: Any, key: str = MAIN) -> Tensor:
        """One of the network's outputs, in the form that the methods below take."""
        return as_scores(named_outputs(outputs)[key], (self.outputs.endings or {}).get(key))

    def losses(self, scores: Tensor, labels: Tensor, in_training: bool) -> Tensor:
        """For each sample. Only training has class weights and smoothing."""
        raise NotImplementedError

    def tally(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores.new_zeros(len(scores))

    def targets(self, labels: Any) -> Any:
        """As PyTorch's own losses take them."""
        return labels

    def own_loss(self, outputs: Any, batch: Batch) -> Tensor:
        """The user's function, in float32 whatever the network ran in."""
        assert self.function
        outputs = tree_map_only(Tensor, lambda y: y.float() if y.is_floating_point() else y, outputs)
        loss = self.function(outputs, self.targets(batch.labels))
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            found = f"one of {dims_text(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise error("loss", f"the loss must be a tensor of one value, the mean over the batch, but is {found}")
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise error("loss", "the loss has no gradient: it doesn't depend on the network's outputs")
        return loss.reshape(())

    def training_loss(self, outputs: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """The sum over the batch that is minimised; and the sums of the main output's loss and of its tally."""

        scores = self.scores(outputs)
        loss = self.own_loss(outputs, batch) * len(scores) if self.function else self.mixed_losses(scores, batch).sum()
        totals = torch.stack([loss.detach(), _mixed(partial(self.tally, scores.detach()), batch).sum()])
        if not self.function:
            for key, weight in self.side_weights.items():
                loss = loss + weight * self.mixed_losses(self.scores(outputs, key), batch).sum()
        return loss, totals

    def mixed_losses(self, scores: Tensor, batch: Batch) -> Tensor:
        """For each sample in training, which may be a mix of two."""
        return _mixed(partial(self.losses, scores, in_training=True), batch)

    # Afterwards

    def run(self, forward: Forward, x: Tensor) -> Tensor:
        """The scores of images of the input's size, as the mean over the recipe's views of them."""
        scores = self._with_mirror(forward, x)
        if not self.recipe.test_shift:
            return scores
        height, width = x.shape[2:]
        by = min(self.recipe.test_shift, height - 1, width - 1)
        padded = F.pad(x, (by,) * 4, mode="reflect")
        for start in (0, 2 * by):
            scores = scores + self._with_mirror(forward, padded[..., start : start + height, start : start + width])
        return scores / 3

    def _with_mirror(self, forward: Forward, x: Tensor) -> Tensor:
        scores = self.scores(forward(x))
        if not self.recipe.test_flip:
            return scores
        mirrored = self.scores(forward(x.flip(3)))
        return (scores + (mirrored.flip(3) if mirrored.dim() == 4 else mirrored)) / 2

    def infer(self, forward: Forward, batch: Batch) -> Tensor:
        """The scores of a batch from this task's store."""
        return self.run(forward, *batch.inputs)

    def observe(self, forward: Forward, batch: Batch) -> dict[str, Tensor]:
        """What the metrics need of one batch."""
        scores = self.infer(forward, batch)
        return {LOSS: self.losses(scores, batch.labels, in_training=False), **self.notes(scores, batch.labels)}

    def notes(self, scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"scores": scores, "labels": labels}

    def figures(self, observed: Observed) -> Figures:
        return Figures({}, {})

    def summarise(self, observed: Observed) -> Scores:
        def number(value: Any) -> Any:
            # Young running statistics can overflow a network that trains well, and JSON has no infinity.
            return np.asarray(value).item() if isfinite(value) else None

        with np.errstate(invalid="ignore", over="ignore"):
            overall, per_class, confusion = self.figures(observed)
            overall = {LOSS: observed[LOSS].astype(np.float64).mean(), **overall}
        by_name = {
            name: {figure: number(values[index]) for figure, values in per_class.items()}
            for index, name in enumerate(self.classes)
        }
        return Scores({name: number(value) for name, value in overall.items()}, by_name, confusion, observed)

    def result(self, scores: Tensor) -> Tensor:
        """Probabilities, or values in the data's own units."""
        raise NotImplementedError

    def predictions(self, scores: Tensor, top: int) -> list[dict[str, Any]]:
        """For each image, what `predict --json` gives."""
        raise NotImplementedError

    def cells(self, prediction: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """A prediction as a row of a table, with each cell's heading."""
        raise NotImplementedError

    def text(self, prediction: Mapping[str, Any]) -> str:
        return ranking_text(prediction["predictions"], "probability")

    def label_text(self, label: np.ndarray) -> str:
        raise NotImplementedError

    def explained(self, scores: Tensor, labels: Tensor) -> tuple[Callable[[Tensor], Tensor], str]:
        """Of one image: what picks the score whose causes Grad-CAM shows, and what it stands for."""
        raise NotImplementedError


def _mixed(figure: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    values = figure(batch.labels)
    return values if batch.own_share is None else torch.lerp(figure(batch.labels.roll(1, 0)), values, batch.own_share)


def ranking(classes: Sequence[str], values: Tensor, top: int, key: str) -> list[list[dict[str, Any]]]:
    """For each row of `values`, its largest with their classes."""
    best = values.topk(min(top, len(classes)))
    return [
        [{"class": classes[index], key: value} for index, value in zip(*row, strict=True)]
        for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def ranking_text(ranked: Sequence[Mapping[str, Any]], key: str) -> str:
    return ", ".join(f"{each['class']} {each[key]:.1%}" for each in ranked)
