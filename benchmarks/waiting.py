"""How long a user waits: for commands, the editor, the first training step and whole epochs.

python benchmarks/waiting.py commands first-steps epochs [--spec NAME]
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import torch
from lsprotocol import types
from PIL import Image
from pygls.lsp.client import LanguageClient

import archdsl
from archdsl.elaborate import bundled_specs
from archdsl.experiments import bench

FIRST_STEP = """
import os, sys
from archdsl.cli import main
from archdsl.training.progress import Display
Display.step = lambda *arguments: os._exit(0)
main(["train", *sys.argv[1:]])
"""
MODULE_STEP = """
import os, timm, torch, archdsl
model = archdsl.optimize(timm.create_model("resnet50"))
model(torch.randn(16, 3, 224, 224)).sum().backward()
os._exit(0)
"""
SNAPSHOT = """
import time, timm, torch, archdsl
model, start = timm.create_model("resnet50"), time.perf_counter()
archdsl.optimize(model, inference=True)(torch.randn(1, 3, 224, 224))
print(time.perf_counter() - start)
"""
SLOW_TO_START = ("vgg16", "expnet", "resnet50", "densenet121", "efficientnet", "googlenet", "convnext", "swin")


def report(title: str, value: float, unit: str, target: float, is_least: bool = False) -> None:
    missed = value < target if is_least else value > target
    print(f"{title}: {value:.2f} {unit} (target {target:g}{', MISSED' if missed else ''})", flush=True)


def median_seconds(work: Callable[[], object], runs: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(runs))


def python(*arguments: str, **variables: str) -> Callable[[], subprocess.CompletedProcess]:
    return lambda: subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, env=os.environ | variables
    )


async def editor_seconds() -> float:
    """From sending an edit of expnet.arch to receiving its diagnostics."""
    client, published, path = LanguageClient("benchmark", "1"), asyncio.Queue(), bundled_specs()["expnet"]
    client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda parameters: published.put_nowait(parameters))
    await client.start_io(sys.executable, "-m", "archdsl", "lsp")
    await client.initialize_async(types.InitializeParams(types.ClientCapabilities()))
    uri, text, times = path.resolve().as_uri(), path.read_text(), []
    client.text_document_did_open(types.DidOpenTextDocumentParams(types.TextDocumentItem(uri, "arch", 0, text)))
    await published.get()
    for version in range(1, 22):
        await asyncio.sleep(0.15)
        change = types.TextDocumentContentChangeWholeDocument(text.replace("growth = 24", f"growth = {version}"))
        start = time.perf_counter()
        client.text_document_did_change(
            types.DidChangeTextDocumentParams(types.VersionedTextDocumentIdentifier(version, uri), [change])
        )
        await published.get()
        times.append(time.perf_counter() - start)
    await client.shutdown_async(None)
    client.exit(None)
    await client.stop()
    return statistics.median(times)


def commands() -> None:
    report("--help", median_seconds(python("-m", "archdsl", "--help"), 9), "s", 0.15)
    for command in ("check", "analyze", "compile"):
        for spec in ("vgg16", "expnet"):
            report(f"{command} {spec}", median_seconds(python("-m", "archdsl", command, spec), 9), "s", 0.3)
    for layers in (1000, 10_000):
        steps = f"repeat {layers // 2} {{ conv(8, 3, padding = 1) -> relu }}"
        Path("deep.arch").write_text(f"network Deep(input = 8x8x8) {{ {steps} }}")
        report(
            f"analyze, {layers:,} layers", median_seconds(python("-m", "archdsl", "analyze", "deep.arch"), 3), "s", 2
        )
    report("diagnostics after an edit", 1000 * asyncio.run(editor_seconds()), "ms", 50)


def photographs(count: int) -> str:
    """A folder of 224-pixel JPEGs with about as much detail as real ones."""
    random = np.random.default_rng(0)
    for index in range(count):
        (folder := Path(f"photographs{count}", f"class{index % 4}")).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (56, 56, 3), dtype=np.uint8))
        coarse.resize((224, 224), Image.Resampling.BICUBIC).save(folder / f"{index}.jpg", quality=90)
    return f"photographs{count}"


def first_steps(specs: tuple[str, ...]) -> None:
    """From starting Python to the end of the first step."""
    folder = photographs(40)
    for spec in specs or SLOW_TO_START:
        data = ["shapes"] if spec in ("vgg16", "expnet") else [folder, "--batch", "8"]
        first_step = python("-c", FIRST_STEP, spec, "--data", *data, ARCHDSL_CACHE=os.path.abspath(f"{spec}-cache"))
        report(f"first step of {spec}, cold", median_seconds(first_step, 1), "s", 45)
        report(f"first step of {spec}, warm", median_seconds(first_step, 1), "s", 5)
    if not specs:
        python("-c", MODULE_STEP)()
        report("first step of timm's ResNet-50, warm", median_seconds(python("-c", MODULE_STEP), 1), "s", 10)
        ready = [float(python("-c", SNAPSHOT)().stdout) for _ in range(2)][-1]
        report("a snapshot of timm's ResNet-50 and its first call, warm", ready, "s", 5)


def epochs(specs: tuple[str, ...]) -> None:
    folder = photographs(800)
    for spec in specs or ("mobilenet_v3",):
        run = archdsl.train(spec, folder, epochs=2, batch=16, precision="float32", quiet=True)
        model, x = archdsl.load(run, optimize=True), torch.randn(16, 3, 224, 224)
        step = bench.training_step(bench.Contender(model, model, [x.to(memory_format=torch.channels_last)]), "float32")
        rate = 16 / bench.race({spec: step}, x.device)[spec]
        report(f"epoch of {spec}", 100 * run.metrics()[-1]["images_per_second"] / rate, "% of the step rate", 85, True)


@click.command()
@click.argument("parts", nargs=-1, required=True, type=click.Choice(["commands", "first-steps", "epochs"]))
@click.option("--spec", "specs", multiple=True, metavar="NAME")
def main(parts: tuple[str, ...], specs: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in parts:
            {"commands": lambda specs: commands(), "first-steps": first_steps, "epochs": epochs}[part](specs)


if __name__ == "__main__":
    main()
