"""archdsl beside hand-written PyTorch. docs/performance.md has the method and the results.

python benchmarks/speed.py training inference latency untuned zoo [--no-compile] [--device cuda]
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click
import plain_networks
import torch
from torch import nn

import archdsl
from archdsl.elaborate import elaborate
from archdsl.experiments import bench
from archdsl.fastpath import disagreement, optimized, tuning
from archdsl.runtime import build
from archdsl.training.hardware import choose_device, tuned_process


class Case(NamedTuple):
    title: str
    spec: str
    parameters: dict[str, Any]
    by_hand: Callable[[], nn.Module] | None = None  # without one, the peer is the spec's own plain module


def vgg(title: str, side: int = 32, config: list = plain_networks.VGG16, norm: bool = False) -> Case:
    parameters = {"input": (3, side, side), "classes": 10, "config": config, "norm": norm}
    return Case(title, "vgg", parameters, lambda: plain_networks.VGG(config, side, 10, norm=norm))


HEADLINE = [vgg("VGG-16"), vgg("VGG-16 with norm", norm=True), Case("ExpNet", "expnet", {}, plain_networks.expnet)]
UNTUNED = [
    (vgg("VGG, widths 40 to 300, 45x45", 45, [40, 40, "M", 100, 100, "M", 200, 200, "M", 300, 300, "M"], True), 32),
    (vgg("VGG-11, 224x224", 224, [64, "M", 128, "M", 256, 256, "M", 512, 512, "M", 512, 512, "M"]), 16),
    (vgg("VGG-16, 32x32"), 16),
    (vgg("VGG, widths 32 to 128, 32x32", 32, [32, 32, "M", 64, 64, "M", 128, 128, "M"], True), 256),
    (
        Case(
            "ExpNet, growth 40, half depth, 57x57",
            "expnet",
            {"growth": 40, "depth": 0.5, "input": (3, 57, 57)},
            lambda: plain_networks.expnet(40, (3, 5, 4, 3)),
        ),
        16,
    ),
    (Case("DenseNet-BC-100, 32x32", "densenet_bc100", {}), 64),
    (Case("DenseNet, depths 4 to 8, 224x224", "densenet", {"depths": [4, 6, 8, 6]}), 16),
]
ZOO = (
    *("alexnet", "allcnn", "convnext", "densenet121", "densenet_bc100", "expnet", "googlenet", "highway", "lenet"),
    *("mobilenet_v2", "mobilenet_v3", "mobilenet_v3_small", "resnet18", "resnet20", "resnet50", "se_resnet50"),
    *("siamese", "speedrun", "tcn", "unet", "vgg11", "vgg_torchvision", "vit"),
)
ZOO_MACS = 10e9


def cells(suite: str, precisions: list[str]) -> Iterator[tuple[Case, str, int, str, float]]:
    """Each case with its mode, batch, precision and target."""
    if suite == "training":
        yield from ((case, "training", 64, precision, 2.0) for case in HEADLINE for precision in precisions)
    elif suite == "inference":
        yield from ((case, "inference", 256, precision, 2.0) for case in HEADLINE for precision in precisions)
    elif suite == "latency":
        yield from ((case, "inference", 1, precision, 1.0) for case in HEADLINE for precision in precisions)
    else:
        yield from ((case, "training", batch, "float32", 1.5) for case, batch in UNTUNED)


def measure(case: Case, mode: str, batch: int, precision: str, device: torch.device, compiles: bool) -> dict:
    torch.compiler.reset()
    network = elaborate(case.spec, case.parameters).network
    plain = (case.by_hand() if case.by_hand else archdsl.load(case.spec, **case.parameters)).to(device).eval()
    ours = optimized(build(network).to(device), network, replayed=device.type == "cuda").eval()
    ours.load_state_dict(dict(zip(ours.state_dict(), plain.state_dict().values(), strict=True)))
    x = torch.randn(batch, *network.input_shape.dims, device=device)
    with torch.no_grad():
        torch.testing.assert_close(ours(x), plain(x), rtol=1e-2, atol=1e-3)
    if mode == "training" and (problem := disagreement(ours.train(), x)):
        raise click.ClickException(f"{case.title}: {problem}")
    return bench.measure(bench.contenders(plain, ours, [x], compiles), mode, precision)


def zoo(device: str | None, names: tuple[str, ...]) -> None:
    """No network may be slower than the best eager peer, at batch 1 or at one that makes a fair step."""
    bench.LEAST_SECONDS = 1.5
    for name in names:
        network = elaborate(name).network
        fair = min(64, max(2, tuning.power_of_two(int(ZOO_MACS / archdsl.analyze(name).macs) + 1) // 2))
        results = {batch: bench.benchmark(network, batch, "float32", device, False)["speedup"] for batch in (1, fair)}
        ratios = [f"{mode} at {batch} {own[mode]:.2f}" for batch, own in results.items() for mode in own]
        missed = any(ratio < 0.95 for own in results.values() for ratio in own.values())
        print(f"{name} | {' | '.join(ratios)} | (target 0.95{', MISSED' * missed})", flush=True)


@click.command()
@click.argument(
    "suites", nargs=-1, required=True, type=click.Choice(["training", "inference", "latency", "untuned", "zoo"])
)
@click.option("--compile/--no-compile", "compiles", default=True, help="Include torch.compile among the peers.")
@click.option("--only", multiple=True, metavar="SPEC", help="Keep to the cases of this spec.")
@click.option("--device")
@tuned_process()
def main(suites: tuple[str, ...], compiles: bool, only: tuple[str, ...], device: str | None) -> None:
    chosen = choose_device(device)
    has_bf16 = torch.cuda.is_bf16_supported(False) if chosen.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    print(f"{tuning.hardware(chosen)}, {torch.get_num_threads()} threads, torch {torch.__version__}; milliseconds")
    if "zoo" in suites:
        zoo(device, only or ZOO)
    for suite in (suite for suite in suites if suite != "zoo"):
        for case, mode, batch, precision, target in cells(suite, ["float32", "bf16"][: 1 + has_bf16]):
            if only and case.spec not in only:
                continue
            figures = measure(case, mode, batch, precision, chosen, compiles)
            times = ", ".join(f"{name} {own['seconds'] * 1e3:.1f}" for name, own in figures.items())
            memory = "/".join(f"{figures[name]['peak_bytes'] / 1e6:.0f}" for name in (bench.OURS, "eager"))
            ratio = bench.speedup(figures)
            verdict = f"{ratio:.2f} (target {target}{', MISSED' * (ratio < target)})"
            print(f"{case.title} | {mode} | {batch} | {precision} | {times} | {memory} MB | {verdict}", flush=True)


if __name__ == "__main__":
    main()
