"""Small image folders whose classes differ in colour."""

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
