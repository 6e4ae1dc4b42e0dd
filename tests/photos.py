"""Small image folders whose classes differ in colour."""

from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


def make_folder(root, count=10, classes=tuple(COLOURS), sizes=((8, 8),), seed=0):
    random = np.random.default_rng(seed)
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(count):
            pixels = COLOURS[name] + random.integers(-30, 30, (*sizes[number % len(sizes)], 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number}.png")
    return root


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return Path(path)


def make_scenes(root, count=8, sizes=((8, 12),), seed=0):
    """Images of coloured patches, with masks of their classes. The top row of each is unlabelled."""
    random = np.random.default_rng(seed)
    for number in range(count):
        height, width = sizes[number % len(sizes)]
        mask = np.kron(random.integers(0, 3, (height, width)), np.ones((2, 2), int))[:height, :width].astype(np.uint8)
        pixels = np.array([*COLOURS.values()])[mask] + random.integers(-30, 30, (height, width, 3))
        mask[0] = 255
        save(root / f"images/{number}.png", pixels.astype(np.uint8))
        save(root / f"masks/{number}.png", mask)
    return root


def make_table(root, task, count=60):
    """Images of one colour each. The labels are its red and blue: as amounts, or as whether they are strong."""
    random, lines = np.random.default_rng(0), ["image,red,blue"]
    for number, colour in enumerate(random.integers(20, 235, (count, 3))):
        save(root / f"images/{number}.png", (colour + random.integers(-20, 20, (8, 8, 3))).astype(np.uint8))
        labels = (colour[0] * 1.5 + 1e6, colour[2] / 1000) if task == "regression" else (colour[::2] > 128).astype(int)
        lines.append(f"images/{number}.png,{labels[0]},{labels[1]}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "labels.csv"


TINY = """
network Tiny(input = 3x8x8, classes = 2) {
    body: {
        conv(8, 3, padding = 1) -> maxpool(2)
        repeat 2 { concat [identity, batchnorm -> relu -> conv(6, 1) -> conv(6, 3, padding = 1)] }
        batchnorm -> relu -> global_avgpool
    }
    dropout(0.1) -> head: linear(classes)
}
train Tiny {
    optimizer = sgd(lr = 0.1, momentum = 0.9)
    epochs = 6
    batch = 7
    augment = [flip, translate(1)]
}
"""
