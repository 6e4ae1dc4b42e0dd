"""The model hubs that `import` and `--pretrained` know: a model by its name, and the preprocessing of its weights."""

import warnings
from typing import Any

from torch import nn

from ..diagnostics import error, suggest
from ..ir.recipe import CenterCrop, Fit, Letterbox, Preprocessing, Stretch
from ..support.extras import require
from ..support.sockets import timing_out


def _torchvision(name: str, pretrained: bool) -> tuple[nn.Module, Preprocessing]:
    from torchvision import models

    if name not in (known := models.list_models(models)):
        raise error("hub", f"torchvision has no classifier {name!r}", hint=suggest(name, known))
    weights = models.get_model_weights(name).DEFAULT
    # These two warn about their slow initialisation unless told what to do.
    is_inception = name in ("googlenet", "inception_v3")
    options = {"init_weights": False} if is_inception else {}
    with warnings.catch_warnings(action="ignore"):
        model = models.get_model(name, weights=weights if pretrained else None, **options)
    own = weights.transforms()
    side = getattr(model, "image_size", own.crop_size[0])  # a ViT without weights is built for 224 pixels
    fit = CenterCrop(fraction=own.crop_size[0] / own.resize_size[0], interpolation=own.interpolation.value)
    # With their weights, the two convert their input once more inside, to this.
    mean, std = ((0.5,) * 3, (0.5,) * 3) if is_inception else (own.mean, own.std)
    return model, Preprocessing(input=(3, side, side), fit=fit, mean=mean, std=std)


def timm_preprocessing(config: dict[str, Any]) -> Preprocessing:
    shared = {"fraction": config["crop_pct"], "interpolation": config["interpolation"]}
    fit: Fit = CenterCrop(**shared)
    if config["crop_mode"] == "squash":
        fit = Stretch(**shared)
    elif config["crop_mode"] == "border":
        fit = Letterbox(**shared, fill=tuple(map(float, config["mean"])))
    return Preprocessing(input=config["input_size"], fit=fit, mean=config["mean"], std=config["std"])


def _timm(name: str, pretrained: bool) -> tuple[nn.Module, Preprocessing]:
    timm = require("timm", "timm", "a timm model")
    if ":" not in name and not timm.is_model(name):
        raise error("hub", f"timm has no model {name!r}", hint=suggest(name, timm.list_models()))
    model = timm.create_model(name, pretrained=pretrained)
    return model, timm_preprocessing(timm.data.resolve_model_data_config(model))


HUBS = {"torchvision": _torchvision, "timm": _timm}
FORMS = ", ".join(f"{hub}:NAME" for hub in HUBS)


def is_hub_name(source: str) -> bool:
    return source.partition(":")[0] in HUBS and ":" in source


def hub_model(source: str, pretrained: bool = False) -> tuple[nn.Module, Preprocessing]:
    """`source` is HUB:NAME. Only `pretrained` downloads weights."""
    hub, _, name = source.partition(":")
    try:
        with timing_out():
            return HUBS[hub](name, pretrained)
    except (OSError, RuntimeError) as problem:
        hint = "check the name and the network, or pass a downloaded file" if pretrained else None
        raise error("download", f"can't get {source}: {str(problem).strip().splitlines()[0]}", hint=hint) from None
