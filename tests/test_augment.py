"""Augmentations, against torchvision's and timm's."""

import numpy as np
import pytest
import torch

from archdsl.data.augment import Pipeline
from archdsl.ir.recipe import Flip, Preprocessing, Stretch, Translate

CPU = torch.device("cpu")


def pipeline_of(*steps, shape=(1, 6, 6)):
    return Pipeline(Preprocessing(input=shape, fit=Stretch()), CPU, steps)


def test_an_alternating_flip_shows_both_sides_in_any_two_epochs():
    pipeline, images = pipeline_of(Flip(alternating=True)), torch.arange(6.0).expand(200, 6, 6)[..., None]

    def flipped(seed, epoch):
        random = np.random.default_rng([seed, epoch])
        order = random.permutation(200)
        (x,) = pipeline(images, torch.zeros(200), pipeline.draw(order, random, seed, epoch)).inputs
        return (x[:, 0, 0, 0] == 5).numpy()[order.argsort()]

    assert all((flipped(0, epoch) != flipped(0, epoch + 1)).all() for epoch in range(3))
    assert 70 < flipped(0, 0).sum() < 130
    assert 70 < (flipped(0, 0) != flipped(1, 0)).sum() < 130


@pytest.mark.parametrize("by", [2, 4])
def test_a_reflected_shift_is_a_window_of_the_padded_image(by):
    image, pipeline = np.arange(20.0).reshape(4, 5), pipeline_of(Translate(by=by, border="reflect"))
    images = torch.tensor(image).expand(900, 4, 5)[..., None]
    (x,) = pipeline(images, torch.zeros(900), pipeline.draw(np.arange(900), np.random.default_rng(0))).inputs
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, by, mode="reflect"), (4, 5))
    assert set(map(tuple, x.flatten(1).tolist())) == set(map(tuple, windows.reshape(-1, 20).tolist()))
