"""How long a user waits: for commands, the editor, the first training step and whole epochs.

python benchmarks/waiting.py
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

from lsprotocol import types
from pygls.lsp.client import LanguageClient

import archdsl
from archdsl.elaborate import bundled_specs, elaborate
from archdsl.experiments import bench

FIRST_STEP = """
import os, sys
from archdsl.cli import main
from archdsl.training.progress import Display
Display.step = lambda *arguments: os._exit(0)
main(["train", sys.argv[1], "--data", "shapes"])
"""


def report(title: str, value: float, unit: str, target: float, is_least: bool = False) -> None:
    missed = value < target if is_least else value > target
    print(f"{title}: {value:.2f} {unit} (target {target:g}{', MISSED' * missed})", flush=True)


def median_seconds(work: Callable[[], object], runs: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(runs))


def python(*arguments: str, **variables: str) -> Callable[[], object]:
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


def main() -> None:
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
    for spec in ("vgg16", "expnet"):
        first_step = python("-c", FIRST_STEP, spec, ARCHDSL_CACHE=os.path.abspath(f"{spec}-cache"))
        report(f"first step of {spec}, cold", median_seconds(first_step, 1), "s", 30)
        report(f"first step of {spec}, warm", median_seconds(first_step, 3), "s", 5)
        run = archdsl.train(spec, "shapes", epochs=2, precision="float32", quiet=True)
        network = elaborate(spec, {"input": (3, 32, 32), "classes": 6}).network
        step = bench.benchmark(network, 64, "float32", None, False)["training"][bench.OURS]["images_per_second"]
        report(f"epoch of {spec}", 100 * run.metrics()[-1]["images_per_second"] / step, "% of the step rate", 90, True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
