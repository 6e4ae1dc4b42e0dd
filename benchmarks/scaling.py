"""Every command and API call, on a small input and on one ten times larger. No ratio should be much over 10.

python benchmarks/scaling.py [WORD...]    # only the rows that have one of these words
"""

import contextlib
import itertools
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from waiting import median_seconds, python

import archdsl

UNITS, IMAGES, RUNS, VARIANTS = 20, 1000, 20, 2  # the small input; a unit is 5 layers
SLIM = {"units": 1}
NAMES = (f"out{number}" for number in itertools.count())
MODEL = """
from torch import nn
class Unit(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a, self.norm, self.b = nn.Conv2d(16, width, 3, padding=1), nn.BatchNorm2d(width), nn.Conv2d(width, 16, 1)
    def forward(self, x):
        return x + self.b(self.norm(self.a(x)).relu())
def deep(units=%d):
    return nn.Sequential(nn.Conv2d(3, 16, 1), *(Unit(8 + unit %% 3 * 8) for unit in range(units)))
"""


def prepare(scale: int) -> None:
    """In the working directory: a deep spec written out in full, its PyTorch twin, images, a run and many runs."""
    widths = np.random.default_rng(0).choice([8, 16, 24], UNITS * scale)
    units = [f"add [identity, conv({width}, 3, padding = 1) -> batchnorm -> relu -> conv(16, 1)]" for width in widths]
    steps = "\n    ".join(["conv(16, 1)", *units, "global_avgpool -> linear(classes)"])
    text = f"network Deep(input = 3x16x16, classes = 10) {{\n    {steps}\n}}\n"
    Path("deep.arch").write_text(text)
    Path("other.arch").write_text(text.replace("conv(24,", "conv(32,"))
    Path("model.py").write_text(MODEL % (UNITS * scale))
    pixels = np.random.default_rng(0).integers(0, 256, (IMAGES * scale, 32, 32, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        (folder := Path("images", f"class{number % 10}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    archdsl.train("resnet20", "images", set=SLIM, epochs=1, out="run", quiet=True)
    record = json.loads(Path("run/run.json").read_text())
    for number in range(RUNS * scale):
        folder = Path(shutil.copytree("run", f"runs/{number}", copy_function=os.link))
        (folder / "run.json").unlink()
        own = {"seed": number % 5, "overrides": {"units": str(1 + number // 5 % 8)}, "pretrained": f"set{number // 40}"}
        (folder / "run.json").write_text(json.dumps(record | own))


def unfinished() -> str:
    """A copy of the run that has a second epoch to go."""
    folder = Path(shutil.copytree("run", next(NAMES)))
    record = json.loads((folder / "run.json").read_text())
    record["recipe"]["epochs"] = 2
    (folder / "run.json").write_text(json.dumps(record))
    return str(folder)


def command(line: str) -> Callable[[], object]:
    def run() -> None:
        words = [{"NEW": NAMES.__next__, "HALF": unfinished}.get(word, word.__str__)() for word in shlex.split(line)]
        python("-m", "archdsl", *words)()

    return run


def rows(scale: int) -> dict[str, tuple[str, Callable[[], object]]]:
    """For each row, what grows and the work."""
    rates = [0.1 / (1 + index) for index in range(VARIANTS * scale)]
    grid = (
        f"sweep resnet20 --set units=1 --data shapes --epochs 1 --vary train.optimizer.lr={','.join(map(str, rates))}"
    )
    tenth = {"train.subset": 0.1, **SLIM}
    x, twin = torch.randn(8, 3, 16, 16), {}
    exec(Path("model.py").read_text(), twin)
    lines = {
        "layers": [
            "check deep.arch",
            "analyze deep.arch",
            "analyze deep.arch --effective",
            "diff deep.arch other.arch",
            "compile deep.arch",
            "graph deep.arch",
            "graph deep.arch -o deep.html",
            "fmt deep.arch",
            "export deep.arch -o deep.pt2",
            "export deep.arch -o deep.onnx",
            "bench deep.arch --batch 8",
            "import model.py:deep --input 3x16x16",
        ],
        "images": [
            "train resnet20 --set units=1 --data images --epochs 1 --out NEW",
            "train --resume HALF",
            "eval run --split train",
            "predict run images",
            f"rank run --at stage2 --images {IMAGES * scale // 10}",
        ],
        "variants": [f"{grid} --dry-run", f"{grid} --set train.subset=0.1 --out NEW"],
        "runs": ["compare runs", "plot runs -o plot.png", "plot runs --x parameters -o plot.png"],
        "nothing": ["--help", "list"],
    }
    calls = {
        "analyze": ("layers", lambda: archdsl.analyze("deep.arch")),
        "load": ("layers", lambda: archdsl.load("deep.arch")),
        "load(optimize=True), and a pass": ("layers", lambda: archdsl.load("deep.arch", optimize=True)(x)),
        "features, and a pass": ("layers", lambda: archdsl.features("deep.arch", "add")(x)),
        "from_module": ("layers", lambda: archdsl.from_module(twin["deep"](), (3, 16, 16))),
        "train": (
            "images",
            lambda: archdsl.train("resnet20", "images", set=SLIM, epochs=1, quiet=True, out=next(NAMES)),
        ),
        "resume": ("images", lambda: archdsl.resume(unfinished(), quiet=True)),
        "batches": ("images", lambda: list(archdsl.batches("run", split="train"))),
        "rank": ("images", lambda: archdsl.rank("run", at="stage2", images=IMAGES * scale // 10)),
        "sweep(dry_run=True)": (
            "variants",
            lambda: archdsl.sweep("resnet20", "shapes", vary={"train.optimizer.lr": rates}, set=tenth, dry_run=True),
        ),
        "compare": ("runs", lambda: str(archdsl.compare("runs"))),
        "plot": ("runs", lambda: archdsl.plot("runs", "plot.png")),
    }

    def title(line: str) -> str:
        kept = [word for word in line.split()[1:] if word in ("--effective", "--resume", "--dry-run", "--x")]
        return " ".join([line.split()[0], *kept, *(end for end in (".html", ".pt2", ".onnx") if end in line)])

    found = {title(line): (grows, command(line)) for grows, own in lines.items() for line in own}
    return found | {f"archdsl.{name}": row for name, row in calls.items()}


def main(words: list[str]) -> None:
    work = {}
    for scale in (1, 10):
        os.mkdir(str(scale))
        with contextlib.chdir(str(scale)):
            prepare(scale)
            work[scale] = rows(scale)
    print("| Seconds | What grows | Small | Ten times | Ratio |\n| --- | --- | ---: | ---: | ---: |")
    for name, (grows, _) in work[1].items():
        if words and not any(word in name for word in words):
            continue
        seconds = []
        for scale in (1, 10):
            with contextlib.chdir(str(scale)):
                # The first call fills the caches, and counts only if it is too long to repeat.
                first = median_seconds(work[scale][name][1], 1)
                seconds.append(
                    first if first > 10 and scale > 1 else median_seconds(work[scale][name][1], 1 + 2 * (first < 1))
                )
        print(
            f"| `{name}` | {grows} | {seconds[0]:.2f} | {seconds[1]:.2f} | {seconds[1] / seconds[0]:.1f} |", flush=True
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main(sys.argv[1:])
