"""Real numbers for each image. The network learns them standardised, and everything else sees their own units."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.samples import REGRESSION, Samples, listed
from ..data.store import Batches
from ..diagnostics import error
from ..ir import MAIN
from ..ir.recipe import Huber, Mae, Mse, Preprocessing, Recipe
from ..runs.record import Outputs, Settings
from . import metrics
from .base import Figures, Observed, Task
from .endings import named_outputs


class InOwnUnits:
    """A forward hook that undoes the standardisation."""

    def __init__(self, outputs: Outputs) -> None:
        self.mean, self.std = outputs.mean, outputs.std

    def convert(self, y: Tensor) -> Tensor:
        return y * y.new_tensor(self.std) + y.new_tensor(self.mean)

    def __call__(self, module: nn.Module, inputs: Any, outputs: Any) -> Any:
        if isinstance(outputs, Mapping) and MAIN not in outputs:  # only features are asked for
            return outputs
        main = self.convert(named_outputs(outputs)[MAIN])
        return {**outputs, MAIN: main} if isinstance(outputs, Mapping) else main


class Regression(Task):
    name, noun = REGRESSION, "targets"
    known_losses = (Mse, Mae, Huber)

    def title(self) -> str:
        return f"regression of {listed(self.classes)}"

    @classmethod
    def adapted(cls, recipe: Recipe, bundled: Collection[str], has_function: bool) -> dict[str, Any]:
        """The bundled recipes are classifiers'. Their flips and crops would change a position, a size or a count."""
        changes = super().adapted(recipe, bundled, has_function)
        moving = ("augment", "resolution", "test_flip", "test_shift")
        changes |= {name: Recipe.model_fields[name].default for name in moving if name in bundled}
        # A squared error's gradient has no bound, and diverges at the rates that suit a cross-entropy.
        return changes | ({"clip": 1.0} if "optimizer" in bundled and recipe.clip is None else {})

    @classmethod
    def check_recipe(cls, recipe: Recipe, has_function: bool) -> None:
        super().check_recipe(recipe, has_function)
        if isinstance(recipe.class_weights, str) and recipe.class_weights != "equal":
            raise error("recipe", "regression has no classes to balance", hint="weight targets by name: {'age': 2}")

    @classmethod
    def measure(cls, settings: Settings, train: Samples, endings: dict[str, str]) -> Outputs:
        mean, std = train.labels.mean(0), train.labels.std(0)
        if MAIN in endings:  # such as a sigmoid or a ReLU, whose range was chosen for the targets as they are
            mean, std = np.zeros_like(mean), np.ones_like(std)
        scaling = {"mean": tuple(mean.tolist()), "std": tuple(np.where(std > 0, std, 1.0).tolist())}
        return super().measure(settings, train, endings).model_copy(update=scaling)

    def store(self, samples: Samples, how: Preprocessing | None, trains: bool = False, keeps: bool = True) -> Batches:
        # Here, in float64, so that a small spread about a large mean survives.
        standardised = replace(samples, labels=(samples.labels - self.outputs.mean) / self.outputs.std)
        return super().store(standardised, how, trains, keeps)

    def scores(self, outputs: Any, key: str = MAIN) -> Tensor:
        return named_outputs(outputs)[key].float().reshape(-1, len(self.classes))

    def losses(self, scores: Tensor, labels: Tensor, in_training: bool) -> Tensor:
        if isinstance(self.loss, Huber):
            values = F.huber_loss(scores, labels, reduction="none", delta=self.loss.delta)
        else:
            values = (scores - labels).abs() if isinstance(self.loss, Mae) else (scores - labels).square()
        return (values * self.weights if in_training and self.weights is not None else values).mean(1)

    def in_units(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float64) * self.outputs.std + self.outputs.mean

    def figures(self, observed: Observed) -> Figures:
        true = self.in_units(observed["labels"])
        errors = self.in_units(observed["scores"]) - true
        squares = (errors**2).mean(0)
        own = {"mae": abs(errors).mean(0), "rmse": np.sqrt(squares), "r2": 1 - metrics.ratio(squares, true.var(0))}
        return Figures({name: metrics.mean(values) for name, values in own.items()}, own)

    def result(self, scores: Tensor) -> Tensor:
        return InOwnUnits(self.outputs).convert(scores)

    def predictions(self, scores: Tensor, top: int) -> list[dict[str, Any]]:
        rows = self.in_units(scores.numpy(force=True)).tolist()
        return [{"values": dict(zip(self.classes, row, strict=True))} for row in rows]

    def cells(self, prediction: Mapping[str, Any]) -> list[tuple[str, Any]]:
        return list(prediction["values"].items())

    def text(self, prediction: Mapping[str, Any]) -> str:
        return self.label_text(np.array([*prediction["values"].values()]))

    def label_text(self, label: np.ndarray) -> str:
        return ", ".join(f"{name} {value:.5g}" for name, value in zip(self.classes, label, strict=True))

    def explained(self, scores: Tensor, labels: Tensor) -> tuple[Callable[[Tensor], Tensor], str]:
        worst = int((scores[0] - labels[0]).abs().argmax())
        if scores[0, worst] < labels[0, worst]:
            return lambda y: -y[0, worst], f"a lower {self.classes[worst]}"
        return lambda y: y[0, worst], f"a higher {self.classes[worst]}"
