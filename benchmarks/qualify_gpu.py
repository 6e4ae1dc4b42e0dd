"""Qualifies a GPU, and prints a Markdown table for docs/gpu.md. It exits with 1 if a check fails.

python benchmarks/qualify_gpu.py [tests] [ladder] [speed] [speedrun]

Without arguments it runs the first three, which download nothing.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch
from xml.etree import ElementTree

import click
import torch

import archdsl
from archdsl.fastpath import tuning
from archdsl.training import ladder, loop
from archdsl.training.hardware import cause, choose_device

ROOT = Path(__file__).parents[1]
# Each is a spec, its data and its options. Every rung must train it to this score.
RECIPES = [
    ("expnet", "shapes", {"epochs": 5, "batch": 64}, "test_accuracy", 0.5),
    ("speedrun", "shapes", {"set": {"train.resolution": "progressive([24], [50%])"}}, "test_accuracy", 0.9),
    ("unet", "shape-masks", {"epochs": 5, "set": {"width": 8}}, "test_miou", 0.7),
]
RUNGS = [
    ladder.Rung(ladder.COMPILED, True),
    *(ladder.Rung(kernels, captures) for captures in (True, False) for kernels in (ladder.OURS, ladder.TORCH)),
]
# The arguments of `archdsl bench`, and the speed-up over the best peer that each must show.
SPEEDUPS = {"vgg16 --input 3x32x32 --set classes=10": 2.0, "expnet": 2.0, "resnet50": 1.0}
BATCH = 64


class Row(NamedTuple):
    result: str
    target: str
    is_met: bool


Checks = Iterator[tuple[str, Callable[[], Row]]]


def python(*arguments: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, stdout=subprocess.PIPE, text=True)


def tests(scratch: Path, device: str) -> Checks:
    report = scratch / "tests.xml"
    finished = python("-m", "pytest", "-q", "-n", 0, "-m", "cuda", f"--junitxml={report}")
    click.echo(finished.stdout, err=True)
    files: dict[str, Counter[str]] = defaultdict(Counter)
    for case in ElementTree.parse(report).iter("testcase"):
        marks = {child.tag for child in case}
        outcome = "failed" if marks & {"failure", "error"} else "skipped" if "skipped" in marks else "passed"
        files[(case.get("classname") or case.get("name", "")).rpartition(".")[2]][outcome] += 1

    def row(counts: Counter[str]) -> Row:
        result = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        return Row(result, "all pass", counts["passed"] > 0 and not counts["failed"])

    for name, counts in files.items():
        yield f"`{name}`", partial(row, counts)


def rungs(scratch: Path, device: str) -> Checks:
    def row(rung: ladder.Rung, spec: str, data: str, options: dict[str, Any], metric: str, least: float) -> Row:
        def one_rung(*arguments: Any) -> ladder.Ladder:
            """A compiled rung needs one below it for short batches, so a drop is refused where it is announced."""
            own = ladder.Ladder(*arguments[:-1], refuse)
            if rung.kernels == ladder.OURS and own.rungs[0].kernels != ladder.OURS:
                refuse("the fast path failed its first check")
            own.rungs, own.may_compile = [rung, ladder.Rung(ladder.TORCH, False)], False
            return own

        with patch.object(loop, "Ladder", one_rung):
            run = archdsl.train(spec, data, out=tempfile.mkdtemp(dir=scratch), device=device, **options)
        last = run.metrics()[-1]
        result = f"{last['images_per_second']:,.0f} images/s, {metric} {last[metric]:.3f}"
        return Row(result, f"{metric} {least}", last[metric] >= least)

    for recipe in RECIPES:
        for rung in RUNGS:
            yield f"`{recipe[0]}` on `{recipe[1]}`, {rung}", partial(row, rung, *recipe)


def refuse(warning: str) -> None:
    raise RuntimeError(warning)


def speed(scratch: Path, device: str) -> Checks:
    def row(spec: str, precision: str, target: float) -> Row:
        options = "--batch", BATCH, "--precision", precision, "--device", device, "--compile", "--json"
        finished = python("-m", "archdsl", "bench", *spec.split(), *options)
        finished.check_returncode()
        seconds = {name: own["seconds"] for name, own in json.loads(finished.stdout)["training"].items()}
        ours = seconds.pop("archdsl")
        best = min(seconds, key=seconds.__getitem__)
        ratio = seconds[best] / ours
        return Row(f"{ratio:.2f}: {ours * 1e3:.1f} ms; {best} {seconds[best] * 1e3:.1f}", f"{target}", ratio >= target)

    has_bf16 = device.startswith("cuda") and torch.cuda.is_bf16_supported(including_emulation=False)
    precision = "bf16" if has_bf16 else "float32"
    for spec, target in SPEEDUPS.items():
        yield f"`{spec}` step, batch {BATCH}, {precision}: speed-up", partial(row, spec, precision, target)


def speedrun(scratch: Path, device: str) -> Checks:
    def row() -> Row:
        start = time.perf_counter()
        epochs = archdsl.train("speedrun", "cifar10", out=scratch / "speedrun", device=device).metrics()
        seconds, accuracy = sum(epoch["seconds"] for epoch in epochs), epochs[-1]["test_accuracy"]
        result = f"{accuracy:.2%} after {seconds:.1f} s of training, {time.perf_counter() - start:.1f} s in all"
        return Row(result, "94%", accuracy >= 0.94)

    yield "`speedrun` on `cifar10`", row


PARTS = {"tests": tests, "ladder": rungs, "speed": speed, "speedrun": speedrun}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--device", default="cuda", show_default=True)
def main(parts: tuple[str, ...], device: str) -> None:
    try:
        chosen = choose_device(device)
    except archdsl.ArchError as problem:
        sys.exit(str(problem))
    lines, all_met = [], True
    with tempfile.TemporaryDirectory() as scratch:
        for part in parts or ("tests", "ladder", "speed"):
            for title, check in PARTS[part](Path(scratch), str(chosen)):
                try:
                    row = check()
                except Exception as problem:  # the other checks are still worth having
                    row = Row(cause(problem).replace("|", "/"), "", False)
                lines.append(f"| {title} | {row.result} | {row.target} | {'yes' if row.is_met else '**no**'} |")
                click.echo(lines[-1], err=True)
                all_met &= row.is_met
    print(f"{tuning.hardware(chosen)}, torch {torch.__version__}, CUDA {torch.version.cuda}\n")
    print("| Check | Result | Target | Met |", "| --- | --- | --- | --- |", *lines, sep="\n")
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
