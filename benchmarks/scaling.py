"""Every command and API call, on a small input and on one ten times larger. README.md has the method and the results.

python benchmarks/scaling.py [WORD...] [--repeats N] [--keep FOLDER]
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from torch.utils.data import TensorDataset

import archdsl

SCALES = 1, 10
# The small inputs. A unit is 5 layers.
UNITS, SKIPS, IMAGES, CLASSES, PIXELS, EPOCHS, VARIANTS, RUNS = 20, 10, 1000, 100, 1_000_000, 10, 2, 20
SIDE = 32

# So small that the time goes to what lies around the network.
TINY = """
network Tiny(input = 3x32x32, classes = 10, width = 8) {
    body: { conv(width, 3, stride = 2, padding = 1) -> batchnorm -> relu -> conv(width, 3, stride = 2, padding = 1) }
    global_avgpool -> fc: linear(classes)
}
train Tiny { epochs = 1 }
"""
PIXELWISE = """
network Pixelwise(input = 3x128x128, classes = 4) { conv(8, 3, padding = 1) -> relu -> conv(classes, 1) }
train Pixelwise { epochs = 1 }
"""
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


def save_noise(path: str, height: int = SIDE, width: int = SIDE, top: int = 256, channels: int = 3) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.randint(0, top, (height, width, channels), np.uint8).squeeze()).save(path)


def write_specs(scale: int) -> None:
    widths = np.random.default_rng(0).choice([8, 16, 24], UNITS * scale)
    units = [f"add [identity, conv({width}, 3, padding = 1) -> batchnorm -> relu -> conv(16, 1)]" for width in widths]
    steps = "\n    ".join(["body: {", "conv(16, 1)", *units, "}", "global_avgpool -> linear(classes)"])
    deep = f"network Deep(input = 3x16x16, classes = 10) {{\n    {steps}\n}}\n"
    down = [f"down{level}: conv(8, 3, padding = 1) -> relu" for level in range(SKIPS * scale)]
    up = [f"concat [identity, @down{level}] -> conv(8, 1)" for level in reversed(range(SKIPS * scale))]
    texts = {
        "deep.arch": deep,
        "other.arch": deep.replace("conv(24,", "conv(32,"),
        "skips.arch": "\n".join(["network Skips(input = 3x16x16) {", *down, *up, "}"]),
        "tiny.arch": TINY,
        "pixelwise.arch": PIXELWISE,
        "model.py": MODEL % (UNITS * scale),
    }
    for name, text in texts.items():
        Path(name).write_text(text)


def write_folders(name: str, images: int, classes: int) -> None:
    for number in range(images):
        save_noise(f"{name}/class{number % classes}/{number}.png")


def write_table(name: str, images: int, columns: int, values: list[float]) -> None:
    paths = sorted(needed("images").rglob("*.png"))[:images]
    rows = [["image", *(f"label{column}" for column in range(columns))]]
    rows += [[path, *np.random.choice(values, columns)] for path in paths]
    Path(name).write_text("\n".join(",".join(map(str, row)) for row in rows))


def write_scenes(name: str, count: int, side: int) -> None:
    for number in range(count):
        save_noise(f"{name}/images/{number}.png", side, side)
        save_noise(f"{name}/masks/{number}.png", side, side, top=4, channels=1)


def write_runs(name: str, count: int) -> None:
    record = json.loads((needed("images-run") / "run.json").read_text())
    for number in range(count):
        folder = Path(shutil.copytree("images-run", f"{name}/{number}", copy_function=os.link))
        (folder / "run.json").unlink()
        own = {"seed": number % 5, "overrides": {"width": str(1 + number // 5 % 8)}, "pretrained": f"set{number // 40}"}
        (folder / "run.json").write_text(json.dumps(record | own))


def write_unfinished(name: str) -> None:
    """A copy of a run that has a second epoch to go."""
    record = json.loads((shutil.copytree(needed("images-run"), Path(name)) / "run.json").read_text())
    record["recipe"]["epochs"] = 2
    Path(name, "run.json").write_text(json.dumps(record))


def write_run(spec: str, data: str, name: str) -> None:
    archdsl.train(spec, needed(data), set={"train.validation": 0.1}, epochs=1, out=name, quiet=True)


def makers(scale: int) -> dict[str, Callable[[str], object]]:
    """What makes each input, by the name that the rows give it."""
    return {
        "few": lambda name: write_folders(name, 40, 2),
        "images": lambda name: write_folders(name, IMAGES * scale, 10),
        "classes": lambda name: write_folders(name, 5 * CLASSES * scale, CLASSES * scale),
        "numbers.csv": lambda name: write_table(name, IMAGES * scale, 2, [0.5, 1.25, 7.5]),
        "tags.csv": lambda name: write_table(name, IMAGES * scale, 5, [0, 1]),
        "wide.csv": lambda name: write_table(name, IMAGES, CLASSES * scale, [0, 1]),
        "scenes": lambda name: write_scenes(name, IMAGES * scale, SIDE),
        "large": lambda name: write_scenes(name, 2, round((PIXELS * scale) ** 0.5)),
        "deep.safetensors": lambda name: save_file(archdsl.load("deep.arch").state_dict(), name),
        "deep-run": partial(write_run, "deep.arch", "few"),
        "images-run": partial(write_run, "tiny.arch", "images"),
        "classes-run": partial(write_run, "tiny.arch", "classes"),
        "numbers-run": partial(write_run, "tiny.arch", "numbers.csv"),
        "wide-run": partial(write_run, "tiny.arch", "wide.csv"),
        "scenes-run": partial(write_run, "pixelwise.arch", "scenes"),
        "large-run": lambda name: archdsl.train("pixelwise.arch", needed("large"), out=name, quiet=True),
        "many-runs": lambda name: write_runs(name, RUNS * scale),
        "unfinished": write_unfinished,
    }


def scale_here() -> int:
    return int(Path.cwd().name)


def needed(name: str) -> Path:
    if not Path(name).exists():
        makers(scale_here())[name](name)
    return Path(name)


COMMANDS = {
    "nothing": ["--help", "list", "show resnet"],
    "layers": [
        "check deep.arch",
        "analyze deep.arch",
        "analyze deep.arch --columns path,macs --format latex",
        "analyze deep.arch --effective -o out/field.png",
        "diff deep.arch other.arch",
        "compile deep.arch",
        "fmt other.arch",
        "graph deep.arch -o out/deep.svg",
        "graph deep.arch -o out/deep.png --dpi 30",
        "graph deep.arch -o out/deep.svg --style volumes",
        "graph deep.arch -o out/deep.html",
        "export deep.arch -o out/deep.pt2",
        "export deep.arch -o out/deep.onnx",
        "export deep-run --best --preprocess -o out/deep.pt2",
        "report deep-run -o out/report.html",
        "train deep.arch --data few --epochs 1 --pretrained body=deep.safetensors --out out/run",
        "bench deep.arch --batch 8",
        "bench model.py:deep --input 3x16x16 --batch 8",
        "import model.py:deep --input 3x16x16",
    ],
    "skips": [
        "graph skips.arch -o out/skips.svg",
        "graph skips.arch -o out/skips.svg --style volumes",
        "graph skips.arch -o out/skips.html",
    ],
    "images": [
        "train tiny.arch --data images --out out/run",
        "train tiny.arch --data tags.csv --out out/run",
        "train tiny.arch --data numbers.csv --out out/run",
        "train pixelwise.arch --data scenes --out out/run",
        "train --resume unfinished",
        "eval images-run --split train",
        "eval scenes-run --split train",
        "report images-run --split train -o out/report.html",
        "report numbers-run --split train -o out/report.html",
        "predict images-run images -o out/guesses.csv",
        "predict scenes-run scenes/images -o out/masks",
        "rank images-run --at body --split train --images {images} -o out/rank.png",
    ],
    "classes": ["eval classes-run", "report classes-run -o out/report.html"],
    "tags": ["train tiny.arch --data wide.csv --out out/run", "report wide-run -o out/report.html"],
    "pixels": [
        "train pixelwise.arch --data large --out out/run",
        "predict large-run large/images -o out/masks",
        "report large-run -o out/report.html",
    ],
    "epochs": ["train tiny.arch --data few --epochs {epochs} --out out/run"],
    "variants": [
        "sweep tiny.arch --data few --vary train.optimizer.lr={rates} --dry-run",
        "sweep tiny.arch --data few --vary train.optimizer.lr={rates} --out out/runs",
    ],
    "runs": ["compare many-runs", "plot many-runs -o out/plot.png", "plot many-runs --x parameters -o out/plot.png"],
}

# Each is a statement that is timed, or one that prepares for it and then that.
CALLS = {
    "layers": [
        "analyze('deep.arch')",
        "load('deep.arch')",
        "load('deep-run', best=True)",
        "load('deep.arch', pretrained='deep.safetensors')",
        "load('deep.arch', optimize=True)(x).sum().backward()",
        "features('deep.arch', 'add')(x)",
        "from_module(deep(), (3, 16, 16))",
        "optimize(deep())(x).sum().backward()",
        "torch.compile(deep(), backend='archdsl')(x).sum().backward()",
        "optimize(deep(), inference=True)(x)",
        "model = load('deep.arch', optimize=True); model(x); explain(model)",
        "predictor('deep-run')('few/class0/0.png')",
    ],
    "images": [
        "train('tiny.arch', 'images', out='out/run', quiet=True)",
        "train('tiny.arch', items(), loss=F.cross_entropy, out='out/run', quiet=True)",
        "train(load('tiny.arch'), 'images', epochs=1, out='out/run', quiet=True)",
        "resume('unfinished', quiet=True)",
        "predictor('images-run')('images')",
        "predictor('scenes-run').masks('scenes/images')",
        "list(batches('images-run', split='train'))",
        "rank('images-run', at='body', split='train', images={images})",
    ],
    "variants": ["sweep('tiny.arch', 'few', vary={{'train.optimizer.lr': [{rates}]}}, dry_run=True)"],
    "runs": ["str(compare('many-runs'))", "plot('many-runs', 'out/plot.png')"],
}


def items() -> TensorDataset:
    count = IMAGES * scale_here()
    return TensorDataset(torch.randn(count, 3, SIDE, SIDE), torch.randint(10, (count,)))


def command(line: str) -> Callable[[], object]:
    words = [sys.executable, "-m", "archdsl", *shlex.split(line)]

    def run() -> None:
        if (done := subprocess.run(words, capture_output=True, text=True)).returncode:
            raise click.ClickException(f"{line} failed:\n{done.stderr}")

    return run


def call(code: str) -> Callable[[], object]:
    names = {name: getattr(archdsl, name) for name in archdsl.__all__}
    names |= {"torch": torch, "F": F, "x": torch.randn(8, 3, 16, 16), "items": items}
    preparation, _, timed = code.rpartition("; ")
    torch.compiler.reset()
    exec(f"{Path('model.py').read_text()}\n{preparation}", names)
    return partial(exec, timed, names)


class Seconds(NamedTuple):
    cpu: float
    wall: float


def now() -> Seconds:
    spent = os.times()
    return Seconds(time.process_time() + spent.children_user + spent.children_system, time.perf_counter())


def measured(text: str, prepare: Callable[[str], Callable[[], object]]) -> Seconds:
    """One row, once, on the inputs of the working directory."""
    scale = scale_here()
    for folder in ("out", "unfinished"):
        shutil.rmtree(folder, ignore_errors=True)
    for name in makers(scale).keys() & set(re.split(r"[ '=/]", text)):
        needed(name)
    rates = ",".join(str(0.1 / (1 + index)) for index in range(VARIANTS * scale))
    work = prepare(text.format(rates=rates, epochs=EPOCHS * scale, images=IMAGES * scale // 10))
    start = now()
    work()
    return Seconds(*(after - before for after, before in zip(now(), start, strict=True)))


def title_of(text: str) -> str:
    """Without what only keeps the benchmark tidy."""
    noise = r" --out \S+|, out='out/run'|, quiet=True|out/|.*; "
    return re.sub(noise, "", text).format(rates="...", epochs="N", images="N")


@click.command()
@click.argument("words", nargs=-1)
@click.option("--repeats", default=2, show_default=True, help="The least time counts, so the first may fill caches.")
@click.option("--keep", type=click.Path(file_okay=False), help="Keep the inputs in this folder, for the next time.")
def main(words: tuple[str, ...], repeats: int, keep: str | None) -> None:
    """With WORDS, only the rows that have one of them, such as `report`, `load(` or `pixels`."""
    np.random.seed(0)
    rows = [(grows, line, command, title_of(line)) for grows, own in COMMANDS.items() for line in own]
    rows += [(grows, code, call, title_of(code)) for grows, own in CALLS.items() for code in own]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(keep or scratch, str(scale)).resolve() for scale in SCALES]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.chdir(folder):
                write_specs(scale_here())
        print("| What grows | Command or call | CPU: small | Large | Ratio | Wall: small | Large |")
        print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
        for grows, text, prepare, title in rows:
            if words and not any(word in f"{grows} {title}" for word in words):
                continue
            times = []
            for folder in folders:
                with contextlib.chdir(folder):
                    times.append(min(measured(text, prepare) for _ in range(repeats)))
            small, large = times
            cpu = f"{small.cpu:.2f} | {large.cpu:.2f} | {large.cpu / small.cpu:.1f}"
            print(f"| {grows} | `{title}` | {cpu} | {small.wall:.2f} | {large.wall:.2f} |", flush=True)


if __name__ == "__main__":
    main()
