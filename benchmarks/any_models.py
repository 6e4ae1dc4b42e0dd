"""Holds `archdsl.optimize` to the plain module on public models: outputs, every gradient and the running statistics.

python benchmarks/any_models.py torchvision segmentation timm transformers detection [--only NAME]

Images are as small as each model allows, since the point is the model's code and not its size.
"""

import copy
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import click
import torch
from torch import nn
from torchvision import models

import archdsl
from archdsl.comparing import lasting_difference, results_of
from archdsl.fastpath import tuning
from archdsl.fastpath.explanation import latest_plans
from archdsl.fastpath.verify import TOLERANCE

TIMM = (
    *("resnet50d", "resnest14d", "res2net50_26w_4s", "seresnext26d_32x4d", "skresnet18", "ecaresnet26t", "resnetv2_50"),
    *(
        "nf_resnet26",
        "dm_nfnet_f0",
        "regnety_004",
        "repvgg_a0",
        "dla34",
        "dpn68",
        "hrnet_w18_small",
        "ese_vovnet19b_dw",
    ),
    *("cspdarknet53", "xception41", "inception_next_atto", "tf_efficientnet_b0", "efficientnetv2_rw_t", "mixnet_s"),
    *("mobilenetv4_conv_small", "ghostnet_100", "rexnet_100", "mobileone_s0", "convnextv2_atto", "poolformer_s12"),
    *("convmixer_1024_20_ks9_p14", "mixer_s32_224", "resmlp_12_224", "vit_tiny_patch16_224", "deit3_small_patch16_224"),
    *("xcit_nano_12_p16_224", "pit_ti_224", "pvt_v2_b0", "swin_tiny_patch4_window7_224", "levit_128s", "mobilevit_xxs"),
    *("edgenext_xx_small", "coatnet_nano_rw_224"),
)
SIDE = 64
Case = tuple[str, Callable[[], nn.Module]]


def with_side(model: nn.Module, side: int) -> nn.Module:
    model.side = side
    return model


def from_torchvision(name: str) -> nn.Module:
    if name.startswith("vit"):
        return with_side(models.get_model(name, image_size=(side := 56 if "14" in name else SIDE)), side)
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    return with_side(models.get_model(name, **options), {"inception_v3": 299, "maxvit_t": 224}.get(name, SIDE))


def from_timm(name: str) -> nn.Module:
    import timm

    model = timm.create_model(name)
    return with_side(model, model.pretrained_cfg["input_size"][1] if model.pretrained_cfg["fixed_input_size"] else SIDE)


def from_transformers(name: str) -> nn.Module:
    import transformers

    config = getattr(transformers, f"{name}Config")(image_size=112)
    return with_side(getattr(transformers, f"{name}Model")(config), 112)


def cases(suite: str) -> Iterator[Case]:
    if suite == "torchvision":
        yield from ((name, partial(from_torchvision, name)) for name in models.list_models(models))
    elif suite == "segmentation":
        for name in models.list_models(models.segmentation):
            yield name, lambda name=name: with_side(models.get_model(name, weights_backbone=None), SIDE)
    elif suite == "timm":
        yield from ((name, partial(from_timm, name)) for name in TIMM)
    elif suite == "transformers":
        yield from ((name, partial(from_transformers, name)) for name in ("ResNet", "ViT", "Dinov2"))
    else:
        for name in ("fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn"):
            yield name, partial(detector, name)


def detector(name: str) -> nn.Module:
    """With few enough boxes, and statistics that fit, for its order of scores not to hang on rounding."""
    limits = {"box_detections_per_img": 5} if "rcnn" in name else {"detections_per_img": 5, "score_thresh": 0.0}
    model = models.get_model(name, weights_backbone=None, min_size=128, max_size=160, num_classes=3, **limits)
    with torch.no_grad():
        for _ in range(30):
            model.backbone(torch.randn(2, 3, 128, 128))
    return with_side(model.eval(), 128)


def check(plain: nn.Module) -> str:
    for weight in plain.parameters():
        if not weight.any():  # a zero would hide the layers before it
            nn.init.normal_(weight, std=0.1)
    shared = {id(weight): weight for weight in plain.parameters()}
    ours, x = archdsl.optimize(copy.deepcopy(plain, shared)), torch.rand(4, 3, plain.side, plain.side)

    def results(model: nn.Module, inputs: list[torch.Tensor]) -> dict:
        torch.manual_seed(1)
        with torch.set_grad_enabled(model.training):
            return results_of(model, inputs)

    problem = lasting_difference(partial(results, ours), partial(results, plain), [x], TOLERANCE)
    plans = [plan for plan in latest_plans(ours) if plan]
    fused, opaque = (sum(getattr(plan, kind).total() for plan in plans) for kind in ("fused", "opaque"))
    verdict = f"FAILED: {problem}" if problem else "equal" if fused else "FAILED: nothing was rewritten"
    regions = sum(plan.regions for plan in plans)
    return f"{verdict} | {len(plans)} graphs, {regions} regions, {fused} nodes fused, {opaque} opaque"


def never_pytorch(key: str, device: torch.device, trials: Callable[[], tuning.Trials], margin: float = 1) -> str:
    """Timing could choose PyTorch, which would then be compared with itself."""
    return "fast" if key.startswith("network") else next(iter(trials()))


@click.command()
@click.argument(
    "suites",
    nargs=-1,
    required=True,
    type=click.Choice(["torchvision", "segmentation", "timm", "transformers", "detection"]),
)
@click.option("--only", multiple=True, metavar="NAME")
def main(suites: tuple[str, ...], only: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    tuning.choose = never_pytorch
    failures = 0
    for name, make in (case for suite in suites for case in cases(suite) if not only or case[0] in only):
        torch.manual_seed(0)
        torch.compiler.reset()
        start, line = time.perf_counter(), check(make())
        failures += "FAILED" in line
        print(f"{name} | {line} | {time.perf_counter() - start:.0f} s", flush=True)
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
