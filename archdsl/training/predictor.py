"""Using a trained run on new images."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..data.augment import Pipeline
from ..data.folders import images_in, left_out_warnings
from ..data.images import decode
from ..data.samples import SEGMENTATION, Samples
from ..diagnostics import error
from .hardware import advising_on_memory, choose_device
from .inference import CPU, WORTH_OPTIMIZING, preprocessing_of, scorer_of, sped_up_scorer
from .run import Run

TOP = 3


def images_of(given: Any) -> tuple[list[Any], list[str]]:
    """The images in files, at any depth in folders, and in memory; and warnings of what the folders hold besides."""
    images: list[Path | Image.Image] = []
    warnings: list[str] = []
    for each in given if isinstance(given, list | tuple) else [given]:
        if isinstance(each, Image.Image):
            images.append(each)
        elif not isinstance(each, str | os.PathLike):
            raise error("image", f"a predictor takes paths and PIL images, and not a {type(each).__name__}")
        elif (path := Path(each)).is_dir():
            others: list[Path] = []
            if not (found := list(images_in(path, others))):
                raise error("image", f"{path} holds no images")
            images += found
            warnings += left_out_warnings(others, path)
        elif path.exists():
            images.append(path)
        else:
            raise error("image", f"there is no file {path}")
    return images, warnings


class Predictor:
    """Called with a path, a PIL image or a list of them, it gives the list that `predict --json` does."""

    def __init__(self, run: Run, best: bool = False, device: str | None = None) -> None:
        self.run, self.best, self.preprocessing = run, best, preprocessing_of(run)
        self.scorer = scorer_of(run, best, choose_device(device))
        self._is_sped_up = False
        self.task, self.classes = self.scorer.task, list(run.record.classes)

    def __repr__(self) -> str:
        return f"Predictor({str(self.run.folder)!r}, {self.task.title()})"

    @cached_property
    def model(self) -> nn.Module:
        """What `load` gives: on the CPU, as the results of `transform` are."""
        return self.run.in_own_units(self.run.trained(best=self.best))

    def transform(self, image: str | os.PathLike[str] | Image.Image) -> Tensor:
        """One image as the model takes it: (channel, row, column), normalised."""
        pixels = decode(image if isinstance(image, Image.Image) else Path(image), self.preprocessing)
        batch = Pipeline(self.preprocessing, CPU)(torch.tensor(pixels)[None], torch.zeros(1))
        return batch.inputs[0][0].contiguous()

    def __call__(self, images: Any, top: int = TOP) -> list[dict[str, Any]]:
        return [without_mask(each) for each in self.each(images_of(images)[0], top)]

    def masks(self, images: Any) -> list[np.ndarray]:
        """For segmentation: the class number of every pixel, at each image's own size."""
        if self.task.name != SEGMENTATION:
            raise error("task", f"{self.run.folder} does {self.task.name}, which gives no masks")
        return [each["mask"] for each in self.each(images_of(images)[0])]

    def each(self, images: list[Path | Image.Image], top: int = TOP) -> Iterator[dict[str, Any]]:
        if not images:
            return
        if len(images) >= WORTH_OPTIMIZING and not self._is_sped_up:
            self._is_sped_up = True
            self.scorer = sped_up_scorer(self.scorer, self.run)
        samples = Samples(images, np.zeros((len(images), 1)))
        store = self.task.store(samples, self.preprocessing, keeps=False)
        with advising_on_memory(self.scorer.batch):
            for image, prediction in zip(images, self.scorer.predictions(store, top), strict=True):
                name = str(image) if isinstance(image, Path) else getattr(image, "filename", None) or None
                yield {"image": name, **prediction}


def without_mask(prediction: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in prediction.items() if key != "mask"}
