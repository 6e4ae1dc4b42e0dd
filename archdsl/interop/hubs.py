"""The model hubs that `import` and `--pretrained` know: a model by its name, and the preprocessing of its weights."""

import warnings
from typing import Any

from PIL import Image
from torch import nn

from ..diagnostics import error, first_line, suggest
from ..ir.recipe import CenterCrop, Fit, Letterbox, Preprocessing, Stretch
from ..support.extras import require
from ..support.sockets import timing_out


def _torchvision(name: str, pretrained: bool, **options: Any) -> tuple[nn.Module, Preprocessing]:
    from torchvision import models

    segmenters = models.list_models(models.segmentation)
    if name not in (known := models.list_models(models) + segmenters):
        raise error("hub", f"torchvision has no classifier or segmentation model {name!r}", hint=suggest(name, known))
    weights = models.get_model_weights(name).DEFAULT
    # These two warn about their slow initialisation unless told what to do.
    is_inception = name in ("googlenet", "inception_v3")
    defaults = {"init_weights": False} if is_inception else {"weights_backbone": None} if name in segmenters else {}
    with warnings.catch_warnings(action="ignore"):
        model = models.get_model(name, weights=weights if pretrained else None, **{**defaults, **options})
    own = weights.transforms()
    if name in segmenters:
        side = own.resize_size[0]
        return model, Preprocessing(input=(3, side, side), fit=Stretch(), mean=own.mean, std=own.std)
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


def _timm(name: str, pretrained: bool, **options: Any) -> tuple[nn.Module, Preprocessing]:
    timm = require("timm", "timm", "a timm model")
    if ":" not in name and not timm.is_model(name):
        raise error("hub", f"timm has no model {name!r}", hint=suggest(name, timm.list_models()))
    model = timm.create_model(name, pretrained=pretrained, **options)
    return model, timm_preprocessing(timm.data.resolve_model_data_config(model))


def _transformers_preprocessing(config: dict[str, Any], channels: int) -> Preprocessing:
    """From an image processor's settings."""
    shared: dict[str, Any] = {"interpolation": Image.Resampling(config["resample"]).name.lower()}
    size, crop = config["size"], config.get("crop_size") if config.get("do_center_crop") else None
    height, width = (size.get(side) or size["shortest_edge"] for side in ("height", "width"))
    fraction = crop["height"] / height if crop else 1.0
    is_stretched = "height" in size
    if "crop_pct" in config:  # ConvNeXt's and ResNet's, which stretch large images
        is_stretched = height >= 384
        fraction = 1.0 if is_stretched else config["crop_pct"]
    fit = (Stretch if is_stretched else CenterCrop)(fraction=fraction, **shared)
    scaling = {"mean": config["image_mean"], "std": config["image_std"]} if config["do_normalize"] else {}
    sides = (crop["height"], crop["width"]) if crop else (height, width)
    return Preprocessing(input=(channels, *sides), fit=fit, **scaling)


def _transformers(name: str, pretrained: bool, **options: Any) -> tuple[nn.Module, Preprocessing]:
    transformers = require("transformers", "hf", "a Hugging Face model")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if kind is None or kind.main_input_name != "pixel_values":
        raise error("hub", f"{name} is not one of transformers' models that take only an image")
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    model = kind.from_pretrained(name, config=config) if pretrained else kind(config)
    return model, _transformers_preprocessing(processor.to_dict(), getattr(config, "num_channels", 3))


HUBS = {"torchvision": _torchvision, "timm": _timm, "hf": _transformers}
FORMS = ", ".join(f"{hub}:NAME" for hub in HUBS)


def is_hub_name(source: str) -> bool:
    return source.partition(":")[0] in HUBS and ":" in source


def hub_model(source: str, pretrained: bool = False, **options: Any) -> tuple[nn.Module, Preprocessing]:
    """`source` is HUB:NAME. Only `pretrained` downloads weights. `options` go to the hub's constructor."""
    hub, _, name = source.partition(":")
    try:
        with timing_out():
            return HUBS[hub](name, pretrained, **options)
    except (OSError, RuntimeError, ValueError) as problem:
        hint = "check the name and the network, or pass a downloaded file" if pretrained else None
        raise error("download", f"can't get {source}: {first_line(problem)}", hint=hint) from None
