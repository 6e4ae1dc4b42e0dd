"""archdsl beside the fastest peer. docs/performance.md has the method and the results.

python benchmarks/speed.py training modules untuned inference [--precision bf16] [--no-compile] [--only TITLE]

To hold both sides to AVX2, set ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

import copy
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import click
import plain_networks
import torch
from torch import nn

from archdsl.comparing import results_of
from archdsl.elaborate import elaborate
from archdsl.experiments import bench
from archdsl.fastpath import tuning
from archdsl.ir import Network
from archdsl.runtime import build
from archdsl.training.hardware import autocast, choose_device, seeded, tuned_process


class Case(NamedTuple):
    title: str
    make: Callable[[], tuple[nn.Module, Network | None]]  # without a network it goes through `archdsl.optimize`
    batch: int
    side: int = 224


def spec(title: str, name: str, batch: int, side: int = 224, **parameters: Any) -> Case:
    def make() -> tuple[nn.Module, Network]:
        network = elaborate(name, {"input": (3, side, side), **parameters}).network
        return build(network), network

    return Case(title, make, batch, side)


def from_timm(name: str, batch: int, side: int, **options: Any) -> Case:
    def make() -> tuple[nn.Module, None]:
        import timm

        return timm.create_model(name, **options), None

    return Case(name, make, batch, side)


VGG, EXPNET = spec("VGG-16", "vgg16", 64, 32, classes=10), spec("ExpNet", "expnet", 64, 32)
TRAINING = [
    spec("ResNet-18", "resnet18", 16),
    spec("ResNet-50", "resnet50", 16),
    spec("DenseNet-121", "densenet121", 8),
    spec("MobileNetV2", "mobilenet_v2", 16),
    spec("MobileNetV3", "mobilenet_v3", 16),
    spec("EfficientNet-B0", "efficientnet", 8),
    spec("ConvNeXt-T", "convnext", 8),
    spec("ViT-B/16", "vit", 4),
    spec("U-Net", "unet", 8),
]
BY_HAND = [
    Case("VGG-16 by hand", lambda: (plain_networks.VGG(side=32, classes=10), None), 64, 32),
    Case("ExpNet by hand", lambda: (plain_networks.expnet(), None), 64, 32),
]
# No kernel or blocking has been tuned on these.
UNTUNED = [
    from_timm("resnet26d", 12, 160),
    from_timm("seresnext26d_32x4d", 6, 192),
    from_timm("regnety_008", 24, 128),
    from_timm("ese_vovnet19b_dw", 10, 176),
    from_timm("tf_efficientnetv2_b0", 12, 192),
    from_timm("mobilenetv4_conv_small", 32, 160),
    from_timm("convnextv2_atto", 12, 160),
    from_timm("deit3_small_patch16_224", 10, 160, img_size=160),
    from_timm("poolformer_s12", 6, 192),
    from_timm("swin_tiny_patch4_window7_224", 3, 224),
]
SERVED = [
    case._replace(batch=batch)
    for case in (spec("VGG-16", "vgg16", 8), EXPNET._replace(batch=256), *TRAINING[:2], *TRAINING[3:5], *TRAINING[6:8])
    for batch in (1, case.batch)
]


class Suite(NamedTuple):
    cases: list[Case]
    trains: bool
    targets: dict[str, tuple[float, float]]  # by precision: for the geometric mean, and for the worst case


SUITES = {
    "training": Suite(TRAINING, True, {"float32": (2.0, 1.4), "bf16": (1.7, 1.2)}),
    "small": Suite([VGG, EXPNET], True, {"float32": (3.0, 2.6), "bf16": (2.0, 2.0)}),
    "record": Suite([spec("speedrun", "speedrun", 1000, 32)], True, {"bf16": (2.0, 2.0)}),
    "modules": Suite(BY_HAND, True, {"float32": (2.0, 2.0)}),
    "untuned": Suite(UNTUNED, True, {"float32": (1.7, 1.1)}),
    "inference": Suite(SERVED, False, {"float32": (1.5, 1.0), "bf16": (1.2, 0.9)}),
    "untuned-inference": Suite(UNTUNED, False, {"float32": (1.2, 0.0)}),
}


def error_ratio(ours: nn.Module, plain: nn.Module, x: torch.Tensor) -> str:
    """Our error in bf16 over PyTorch's, for the output and for all gradients together, against float64."""

    def results(model: nn.Module, x: torch.Tensor, precision: str) -> list[torch.Tensor]:
        with seeded(0, x.device):
            found = results_of(model, [x], autocast(x.device, precision)(model))
        gradients = [own.flatten() for name, own in found.items() if "gradient" in name and own is not None]
        return [found["output"].double(), torch.cat(gradients).double()]

    exact = results(copy.deepcopy(plain).double(), x.double(), "float32")
    errors = [
        [torch.dist(a, b) for a, b in zip(results(model, x, "bf16"), exact, strict=True)] for model in (ours, plain)
    ]
    return "errors " + " and ".join(f"{ours / theirs:.2f}" for ours, theirs in zip(*errors, strict=True))


def prepared(case: Case, trains: bool, device: torch.device) -> tuple[nn.Module, nn.Module, torch.Tensor]:
    torch.compiler.reset()
    torch.manual_seed(0)
    plain, network = case.make()
    plain = plain.to(device).train(trains)
    return (
        plain,
        bench.optimized_copy(plain, network, device),
        torch.randn(case.batch, 3, case.side, case.side, device=device),
    )


def measure(case: Case, trains: bool, precision: str, device: torch.device, compiles: bool) -> float:
    plain, ours, x = prepared(case, trains, device)
    few, notes = x[:2], []
    with torch.set_grad_enabled(trains):
        if problem := bench.difference(ours, plain, [few]):
            raise click.ClickException(f"{case.title}: {problem}")
    found = bench.contenders(plain, ours, [x], compiles and trains)
    if trains:
        figures = bench.measure_training(found, precision)
        notes.append(f"memory {figures[bench.OURS]['peak_bytes'] / figures['eager']['peak_bytes']:.0%}")
        notes += (
            [error_ratio(bench.optimized_copy(plain, case.make()[1], device), plain, few)]
            if precision == "bf16"
            else []
        )
    else:
        peers = {name: found[name] for name in (bench.OURS, "channels-last")}
        figures = bench.measure_inference(peers, precision, notes.append)
    times = ", ".join(f"{name} {own['seconds'] * 1e3:.4g}" for name, own in figures.items())
    print(" | ".join([case.title, str(case.batch), times, f"{bench.speedup(figures):.2f}", *notes]), flush=True)
    return bench.speedup(figures)


@click.command()
@click.argument("suites", nargs=-1, required=True, type=click.Choice(list(SUITES)))
@click.option("--precision", default="float32", type=click.Choice(["float32", "bf16"]))
@click.option(
    "--compile/--no-compile", "compiles", default=True, help="Include torch.compile among the peers in training."
)
@click.option("--only", multiple=True, metavar="TITLE")
@click.option("--rounds", default=bench.LEAST_ROUNDS, help="The fewest turns that each contender takes.")
@click.option("--device")
@tuned_process()
def main(
    suites: tuple[str, ...], precision: str, compiles: bool, only: tuple[str, ...], rounds: int, device: str | None
) -> None:
    bench.LEAST_ROUNDS, bench.LEAST_SECONDS = rounds, 0.5 * rounds
    chosen = choose_device(device)
    print(f"{tuning.hardware(chosen)}, {torch.get_num_threads()} threads, torch {torch.__version__}, {precision}; ms")
    for name in suites:
        cases, trains, targets = SUITES[name]
        run = partial(measure, trains=trains, precision=precision, device=chosen, compiles=compiles)
        if ratios := [run(case) for case in cases if not only or case.title in only]:
            mean, worst = targets.get(precision, (0, 0))
            print(
                f"{name}: mean {geometric_mean(ratios):.2f} (target {mean}), worst {min(ratios):.2f} (target {worst})"
            )


if __name__ == "__main__":
    main()
