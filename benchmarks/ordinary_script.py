"""`archdsl train` against the script that most people write: eager, a DataLoader, and PyTorch's defaults.

python benchmarks/ordinary_script.py
"""

import json
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import plain_networks
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from archdsl.data.shapes import shapes

WARM_UP, STEPS, BATCH = 2, 15, 64


def ordinary_rate(model: torch.nn.Module) -> float:
    train = shapes().splits["train"]
    images = torch.from_numpy(train.items).permute(0, 3, 1, 2).contiguous() / 255
    batches = DataLoader(TensorDataset(images, torch.from_numpy(train.labels)), BATCH, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, weight_decay=1e-4)
    times = []
    for x, y in islice(batches, WARM_UP + STEPS):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        times.append(time.perf_counter())
    return STEPS * BATCH / (times[-1] - times[WARM_UP - 1])


def our_rate(spec: str) -> float:
    """Of a first epoch, in a process of its own, so that its allocator setting doesn't reach the script."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--data", "shapes", "--epochs", "1", "--precision", "float32", "--device", "cpu", "--out", folder]
        recipe = ["--set", "train.optimizer=sgd(0.01, 0.9, true, 1e-4)"]
        subprocess.run(
            [sys.executable, "-m", "archdsl", "train", spec, *options, *recipe], check=True, capture_output=True
        )
        return json.loads(Path(folder, "metrics.jsonl").read_text())["images_per_second"]


if __name__ == "__main__":
    for spec, model in (
        ("vgg16", plain_networks.VGG(side=32, classes=6)),
        ("expnet", plain_networks.expnet(classes=6)),
    ):
        ours, theirs = our_rate(spec), ordinary_rate(model)
        print(f"{spec}: {ours:.0f} images/s against {theirs:.0f}, {ours / theirs:.2f} times")
