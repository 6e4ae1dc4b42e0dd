"""`archdsl train` against the script that most people write: eager, a DataLoader, and PyTorch's defaults.

python benchmarks/ordinary_script.py                    # 32-pixel images in memory
python benchmarks/ordinary_script.py FOLDER [SPEC...]   # RandAugment on the JPEGs in FOLDER/{train,test}/CLASS/
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import plain_networks
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, models
from torchvision.transforms import v2

from archdsl.data.shapes import shapes

WARM_UP, STEPS, BATCH = 2, 15, 64
PHOTO_BATCH, PHOTO_EPOCHS = 32, 2
TWINS = {"resnet18": "resnet18", "resnet50": "resnet50", "mobilenet_v3": "mobilenet_v3_large"}


def step_times(model: torch.nn.Module, batches: Iterable[Any]) -> list[float]:
    """When each step ended."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, weight_decay=1e-4)
    times = []
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        times.append(time.perf_counter())
    return times


def ordinary_rate(model: torch.nn.Module) -> float:
    train = shapes().splits["train"]
    images = torch.from_numpy(train.items).permute(0, 3, 1, 2).contiguous() / 255
    batches = DataLoader(TensorDataset(images, torch.from_numpy(train.labels)), BATCH, shuffle=True)
    times = step_times(model, islice(batches, WARM_UP + STEPS))
    return STEPS * BATCH / (times[-1] - times[WARM_UP - 1])


def ordinary_photo_rates(spec: str, folder: Path) -> list[float]:
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.RandAugment(), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    train = datasets.ImageFolder(folder / "train", v2.Compose(steps))
    loader = DataLoader(train, PHOTO_BATCH, shuffle=True, num_workers=os.cpu_count() or 1, persistent_workers=True)
    model, start = models.get_model(TWINS[spec], num_classes=len(train.classes)), time.perf_counter()
    times = step_times(model, (batch for _ in range(PHOTO_EPOCHS) for batch in loader))
    return [len(train) / (end - begin) for begin, end in pairwise([start, *times[len(loader) - 1 :: len(loader)]])]


def our_rates(spec: str, *options: str) -> list[float]:
    """Of each epoch, in a process of its own, so that its allocator setting doesn't reach the script."""
    with tempfile.TemporaryDirectory() as folder:
        options += ("--precision", "float32", "--device", "cpu", "--out", folder)
        options += ("--set", "train.optimizer=sgd(0.01, 0.9, true, 1e-4)")
        subprocess.run([sys.executable, "-m", "archdsl", "train", spec, *options], check=True, capture_output=True)
        return [
            json.loads(line)["images_per_second"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()
        ]


def report(title: str, ours: float, theirs: float) -> None:
    print(f"{title}: {ours:.1f} images/s against {theirs:.1f}, {ours / theirs:.2f} times", flush=True)


def in_memory() -> None:
    for spec, model in (
        ("vgg16", plain_networks.VGG(side=32, classes=6)),
        ("expnet", plain_networks.expnet(classes=6)),
    ):
        report(spec, our_rates(spec, "--data", "shapes", "--epochs", "1")[0], ordinary_rate(model))


def photos(folder: Path, specs: Iterable[str]) -> None:
    """Both decode every file in the first epoch. In the second, archdsl has kept as many as it has room for."""
    options = ["--data", str(folder), "--input", "3x224x224", f"--epochs={PHOTO_EPOCHS}", f"--batch={PHOTO_BATCH}"]
    options += ["--set", "train.augment=[random_resized_crop, flip, rand_augment]"]
    for spec in specs:
        rates = zip(our_rates(spec, *options), ordinary_photo_rates(spec, folder), strict=True)
        for epoch, (ours, theirs) in enumerate(rates, 1):
            report(f"{spec}, epoch {epoch}", ours, theirs)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        photos(Path(sys.argv[1]), sys.argv[2:] or TWINS)
    else:
        in_memory()
