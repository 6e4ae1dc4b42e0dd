"""Rotation, colour jitter, and the operations that RandAugment and TrivialAugment choose from, on one image."""

from collections.abc import Callable
from math import atan, degrees
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision.transforms.v2.functional as F
from PIL import Image
from torchvision.transforms import InterpolationMode

from ..ir.recipe import ColorJitter, RandAugment, Rotate, TrivialAugment
from .samples import UNLABELLED

LEVELS = 30  # torchvision's magnitudes are the whole numbers up to this
TIMM_LEVELS = 10


class Canvas:
    """An image and any mask, as torchvision's functions take them.

    Pillow is the fastest, but has only 8 bits and one or three channels. Any other image is a tensor from 0 to 1.
    """

    def __init__(self, pixels: np.ndarray, mask: np.ndarray | None, fill: np.ndarray | None, interpolation: str):
        """Without `fill`, what a move uncovers is black."""
        self.height, self.width, self.channels = pixels.shape
        self.dtype, self.mask = pixels.dtype, None if mask is None else Image.fromarray(mask)
        self.image: Any
        self.is_pillow = pixels.dtype == np.uint8 and self.channels in (1, 3)
        if self.is_pillow:
            self.image = Image.fromarray(pixels[..., 0] if self.channels == 1 else pixels)
        else:
            # A Dataset's tensor may be normalised already, and must not be clipped.
            self.black = min(0.0, float(pixels.min()))
            self.span = (255.0 if pixels.dtype == np.uint8 else max(1.0, float(pixels.max()))) - self.black
            self.image = torch.from_numpy((pixels.astype(np.float32) - self.black) / self.span).permute(2, 0, 1)
            fill = None if fill is None else (fill - self.black) / self.span
            interpolation = "bilinear" if interpolation == "bicubic" else interpolation  # tensors lack it
        self.fill, self.interpolation = 0 if fill is None else fill.tolist(), InterpolationMode(interpolation)

    def arrays(self) -> tuple[np.ndarray, np.ndarray | None]:
        mask = None if self.mask is None else np.asarray(self.mask)
        if self.is_pillow:
            return np.atleast_3d(np.asarray(self.image)), mask
        values = self.image.permute(1, 2, 0).numpy() * self.span + self.black
        return (values.round() if self.dtype == np.uint8 else values).astype(self.dtype), mask

    def move(self, function: Callable[..., Any], **arguments: Any) -> None:
        self.image = function(self.image, **arguments, interpolation=self.interpolation, fill=self.fill)
        if self.mask is not None:
            self.mask = function(self.mask, **arguments, interpolation=InterpolationMode.NEAREST, fill=UNLABELLED)

    def shift(self, across: float, down: float) -> None:
        self.move(F.affine, angle=0.0, translate=[across, down], scale=1.0, shear=[0.0, 0.0])

    def shear(self, across: float, down: float) -> None:
        angles = [degrees(atan(across)), degrees(atan(down))]
        self.move(F.affine, angle=0.0, translate=[0, 0], scale=1.0, shear=angles, center=[0, 0])

    def recolour(self, function: Callable[..., Any], *arguments: Any) -> None:
        if self.channels in (1, 3):
            self.image = function(self.image, *arguments)
        else:  # each channel as a grey image
            self.image = function(self.image[:, None], *arguments)[:, 0]


def _posterize(image: Any, bits: int) -> Any:
    return F.posterize(image, bits) if bits else F.adjust_brightness(image, 0.0)


def _solarize(image: Any, threshold: float) -> Any:
    return F.solarize(image, threshold if isinstance(image, Image.Image) else min(1.0, threshold / 255))


def _brighten_shadows(image: Any, amount: int) -> Any:
    if isinstance(image, Image.Image):
        return image.point([*range(amount, 128 + amount), *range(128, 256)] * len(image.getbands()))
    return torch.where(image < 0.5, image + amount / 255, image)


class Ranges(NamedTuple):
    """What the operations do at the highest magnitude."""

    shear: float
    degrees: float
    enhancement: float


USUAL, WIDE = Ranges(0.3, 30.0, 0.9), Ranges(0.99, 135.0, 0.99)
# It takes a strength from -1 to 1.
Operation = Callable[[Canvas, float], None]


def _common(most: Ranges) -> dict[str, Operation]:
    def enhancing(function: Callable[..., Any]) -> Operation:
        return lambda canvas, strength: canvas.recolour(function, 1 + strength * most.enhancement)

    return {
        "shear_x": lambda canvas, strength: canvas.shear(strength * most.shear, 0),
        "shear_y": lambda canvas, strength: canvas.shear(0, strength * most.shear),
        "rotate": lambda canvas, strength: canvas.move(F.rotate, angle=strength * most.degrees),
        "brightness": enhancing(F.adjust_brightness),
        "saturation": enhancing(F.adjust_saturation),
        "contrast": enhancing(F.adjust_contrast),
        "sharpness": enhancing(F.adjust_sharpness),
        "autocontrast": lambda canvas, _: canvas.recolour(F.autocontrast),
        "equalize": lambda canvas, _: canvas.recolour(F.equalize),
    }


RAND_AUGMENT: dict[str, Operation] = _common(USUAL) | {
    "identity": lambda canvas, _: None,
    "shift_x": lambda canvas, strength: canvas.shift(int(strength * canvas.width * 150 / 331), 0),
    "shift_y": lambda canvas, strength: canvas.shift(0, int(strength * canvas.height * 150 / 331)),
    "posterize": lambda canvas, strength: canvas.recolour(_posterize, round(8 - 4 * abs(strength))),
    "solarize": lambda canvas, strength: canvas.recolour(_solarize, 255 * (1 - abs(strength))),
}
TRIVIAL_AUGMENT: dict[str, Operation] = {
    **RAND_AUGMENT,
    **_common(WIDE),
    "shift_x": lambda canvas, strength: canvas.shift(int(32 * strength), 0),
    "shift_y": lambda canvas, strength: canvas.shift(0, int(32 * strength)),
    "posterize": lambda canvas, strength: canvas.recolour(_posterize, round(8 - 6 * abs(strength))),
}
TIMM_RAND_AUGMENT: dict[str, Operation] = _common(USUAL) | {
    "invert": lambda canvas, _: canvas.recolour(F.invert),
    "shift_x": lambda canvas, strength: canvas.shift(0.45 * strength * canvas.width, 0),
    "shift_y": lambda canvas, strength: canvas.shift(0, 0.45 * strength * canvas.height),
    "posterize": lambda canvas, strength: canvas.recolour(_posterize, 4 - int(4 * abs(strength))),
    "solarize": lambda canvas, strength: canvas.recolour(_solarize, 256 - int(256 * abs(strength))),
    "solarize_add": lambda canvas, strength: canvas.recolour(_brighten_shadows, int(110 * abs(strength))),
}


def _apply_one_of(operations: dict[str, Operation], canvas: Canvas, level: float, random: np.random.Generator) -> None:
    operation = list(operations.values())[random.integers(len(operations))]
    operation(canvas, level if random.random() < 0.5 else -level)


def _rand_augment(step: RandAugment, canvas: Canvas, random: np.random.Generator) -> None:
    is_timm = step.style == "timm"
    for _ in range(step.ops):
        if not is_timm or random.random() < 0.5:
            level = random.normal(step.magnitude, step.std) / (TIMM_LEVELS if is_timm else LEVELS)
            _apply_one_of(TIMM_RAND_AUGMENT if is_timm else RAND_AUGMENT, canvas, min(1.0, max(0.0, level)), random)


def _jitter(step: ColorJitter, canvas: Canvas, random: np.random.Generator) -> None:
    factors = (
        (F.adjust_brightness, step.brightness),
        (F.adjust_contrast, step.contrast),
        (F.adjust_saturation, step.saturation),
    )
    changes = [(function, random.uniform(max(0, 1 - most), 1 + most)) for function, most in factors if most]
    if step.hue:
        changes.append((F.adjust_hue, random.uniform(-step.hue, step.hue)))
    for index in random.permutation(len(changes)):
        canvas.recolour(*changes[index])


def operated(
    step: Rotate | ColorJitter | RandAugment | TrivialAugment,
    pixels: np.ndarray,
    mask: np.ndarray | None,
    mean: np.ndarray,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray | None]:
    """`mean` is the mean colour, in the units of `pixels`."""
    match step:
        case Rotate():
            canvas = Canvas(pixels, mask, mean, step.interpolation)
            canvas.move(F.rotate, angle=random.uniform(-step.degrees, step.degrees))
        case ColorJitter():
            _jitter(step, canvas := Canvas(pixels, mask, None, "nearest"), random)
        case RandAugment(style="timm"):
            _rand_augment(step, canvas := Canvas(pixels, mask, mean, "bicubic"), random)
        case RandAugment():
            _rand_augment(step, canvas := Canvas(pixels, mask, None, "nearest"), random)
        case TrivialAugment():
            canvas = Canvas(pixels, mask, None, "nearest")
            _apply_one_of(TRIVIAL_AUGMENT, canvas, int(random.integers(LEVELS + 1)) / LEVELS, random)
    return canvas.arrays()
