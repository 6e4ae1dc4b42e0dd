"""How a network is trained. The fields of each part are the arguments of its function in a `train` block."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, StrictBool, StrictFloat, StrictInt, model_validator

from .frozen import Frozen

Count = Annotated[StrictInt, Field(gt=0, lt=2**31)]
Positive = Annotated[StrictFloat, Field(gt=0)]
NonNegative = Annotated[StrictFloat, Field(ge=0)]
Fraction = Annotated[StrictFloat, Field(ge=0, le=1)]
Share = Annotated[StrictFloat, Field(gt=0, le=1)]
Zoom = Annotated[StrictFloat, Field(gt=0, le=2)]  # above 1, a border is added
Interpolation = Literal["nearest", "bilinear", "bicubic"]
Decay = Annotated[StrictFloat, Field(ge=0, lt=1)]
# A whole number counts epochs or pixels. A fraction is of the run, or of the image side.
Extent = Annotated[StrictInt, Field(ge=0, lt=2**31)] | Fraction


class Sgd(Frozen):
    kind: Literal["sgd"] = "sgd"
    lr: Positive = 0.01
    momentum: Decay = 0.0
    nesterov: StrictBool = False
    weight_decay: NonNegative = 0.0

    @model_validator(mode="after")
    def _nesterov_needs_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        return self


class AdamW(Frozen):
    kind: Literal["adamw"] = "adamw"
    lr: Positive = 0.001
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.01


class Lamb(Frozen):
    kind: Literal["lamb"] = "lamb"
    lr: Positive = 0.001
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: Positive = 1e-6
    weight_decay: NonNegative = 0.01


class Muon(Frozen):
    kind: Literal["muon"] = "muon"
    lr: Positive = 0.02
    momentum: Decay = 0.95
    nesterov: StrictBool = True
    weight_decay: NonNegative = 0.0
    iterations: Annotated[StrictInt, Field(gt=0, lt=100)] = 5
    fixed_norm: StrictBool = False
    rest: Annotated[Sgd | AdamW | Lamb, Field(discriminator="kind")] = Field(default_factory=AdamW)


class Constant(Frozen):
    kind: Literal["constant"] = "constant"
    warmup: Extent = 0


class Steps(Frozen):
    kind: Literal["steps"] = "steps"
    at: tuple[Extent, ...]
    factor: Positive = 0.1
    warmup: Extent = 0


class Cosine(Frozen):
    kind: Literal["cosine"] = "cosine"
    warmup: Extent = 0
    final: Fraction = 0.0


class OneCycle(Frozen):
    kind: Literal["one_cycle"] = "one_cycle"
    warmup: Extent = 0.25
    final: Fraction = 0.0


class Progressive(Frozen):
    kind: Literal["progressive"] = "progressive"
    sides: tuple[Count | Share, ...]
    until: tuple[Extent, ...]

    @model_validator(mode="after")
    def _each_side_has_an_end(self) -> Self:
        if len(self.sides) != len(self.until):
            raise ValueError("progressive needs one entry in until for each of its sides")
        return self


class Flip(Frozen):
    kind: Literal["flip"] = "flip"
    alternating: StrictBool = False


class VerticalFlip(Frozen):
    kind: Literal["vertical_flip"] = "vertical_flip"
    alternating: StrictBool = False


class Translate(Frozen):
    kind: Literal["translate"] = "translate"
    by: Extent
    border: Literal["mean", "reflect"] = "mean"


class Cutout(Frozen):
    kind: Literal["cutout"] = "cutout"
    size: Extent


class Mixup(Frozen):
    kind: Literal["mixup"] = "mixup"
    alpha: Positive = 0.2


class CutMix(Frozen):
    kind: Literal["cutmix"] = "cutmix"
    alpha: Positive = 1.0


class RandomResizedCrop(Frozen):
    kind: Literal["random_resized_crop"] = "random_resized_crop"
    scale: tuple[Share, Share] = (0.08, 1.0)
    ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3)
    size: Count | Share = 1.0  # of the short side. It is never more than the input's.
    interpolation: Interpolation = "bilinear"


class Rotate(Frozen):
    kind: Literal["rotate"] = "rotate"
    degrees: Annotated[StrictFloat, Field(ge=0, le=180)]
    interpolation: Interpolation = "bilinear"


class ColorJitter(Frozen):
    kind: Literal["color_jitter"] = "color_jitter"
    brightness: NonNegative = 0.0
    contrast: NonNegative = 0.0
    saturation: NonNegative = 0.0
    hue: Annotated[StrictFloat, Field(ge=0, le=0.5)] = 0.0

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not (self.brightness or self.contrast or self.saturation or self.hue):
            raise ValueError("color_jitter needs an amount, as in color_jitter(0.4, 0.4, 0.4)")
        return self


class RandAugment(Frozen):
    kind: Literal["rand_augment"] = "rand_augment"
    ops: Annotated[StrictInt, Field(ge=0, le=100)] = 2
    magnitude: Annotated[StrictFloat, Field(ge=0, le=30)] = 9.0
    std: NonNegative = 0.0
    style: Literal["torchvision", "timm"] = "torchvision"

    @model_validator(mode="after")
    def _within_its_scale(self) -> Self:
        if self.style == "timm" and self.magnitude > 10:
            raise ValueError("timm's magnitudes go from 0 to 10")
        return self


class TrivialAugment(Frozen):
    kind: Literal["trivial_augment"] = "trivial_augment"


class RandomErasing(Frozen):
    kind: Literal["random_erasing"] = "random_erasing"
    p: Fraction = 0.5
    scale: tuple[Share, Share] = (0.02, 0.33)
    ratio: tuple[Positive, Positive] = (0.3, 3.3)
    fill: Literal["mean", "noise"] = "mean"


class Repeated(Frozen):
    kind: Literal["repeated"] = "repeated"
    times: Count = 3


class CenterCrop(Frozen):
    kind: Literal["center_crop"] = "center_crop"
    fraction: Zoom = 1.0
    interpolation: Interpolation = "bilinear"


class Stretch(Frozen):
    kind: Literal["stretch"] = "stretch"
    interpolation: Interpolation = "bilinear"
    fraction: Share = 1.0


class Letterbox(Frozen):
    kind: Literal["letterbox"] = "letterbox"
    fraction: Zoom = 1.0
    interpolation: Interpolation = "bilinear"
    fill: Annotated[tuple[Fraction, ...], Field(min_length=1)] = (0.0,)


class Tiles(Frozen):
    kind: Literal["tiles"] = "tiles"
    overlap: Annotated[StrictFloat, Field(ge=0, le=0.75)] = 0.25


class Statistics(Frozen):
    kind: Literal["statistics"] = "statistics"
    mean: tuple[StrictFloat, ...]
    std: tuple[Positive, ...]


class CrossEntropy(Frozen):
    kind: Literal["cross_entropy"] = "cross_entropy"


class Bce(Frozen):
    kind: Literal["bce"] = "bce"
    threshold: Decay | None = None  # after mixing, a class with a larger share than this is wholly there


class Focal(Frozen):
    kind: Literal["focal"] = "focal"
    gamma: NonNegative = 2.0


class Dice(Frozen):
    kind: Literal["dice"] = "dice"
    cross_entropy: NonNegative = 0.0  # the weight with which that loss is added


class Mse(Frozen):
    kind: Literal["mse"] = "mse"


class Mae(Frozen):
    kind: Literal["mae"] = "mae"


class Huber(Frozen):
    kind: Literal["huber"] = "huber"
    delta: Positive = 1.0


Optimizer = Sgd | AdamW | Lamb | Muon
Schedule = Constant | Steps | Cosine | OneCycle
Mixing = Mixup | CutMix
Geometric = Flip | VerticalFlip | Translate | Rotate | RandomResizedCrop
Augmentation = Geometric | ColorJitter | RandAugment | TrivialAugment | Cutout | RandomErasing | Mixing | Repeated
Fit = CenterCrop | Stretch | Letterbox | Tiles
Loss = CrossEntropy | Bce | Focal | Dice | Mse | Mae | Huber

PARTS: dict[str, type[Frozen]] = {
    part.model_fields["kind"].default: part
    for part in get_args(Optimizer | Schedule | Progressive | Augmentation | Fit | Statistics | Loss)
}
_BY_KIND = Field(discriminator="kind")
# Beside labels, these name parts of any model.
NORMS, BIASES = KINDS_OF_WEIGHT = "norms", "biases"
# A bare word is text for these, since a shell takes the quotes off `--set train.task='regression'`.
TEXT_SETTINGS = ("normalize", "interpolation", "task", "class_weights", "sampling", "whiten")


class Recipe(Frozen):
    optimizer: Annotated[Optimizer, _BY_KIND] = Field(default_factory=AdamW)
    optimizers: dict[str, Annotated[Optimizer, _BY_KIND]] = Field(default_factory=dict)
    no_decay: tuple[str, ...] = ()
    schedule: Annotated[Schedule, _BY_KIND] = Field(default_factory=lambda: Cosine(warmup=0.05))
    epochs: Count = 10
    batch: Count = 64
    accumulate: Count = 1
    clip: Positive | None = None
    label_smoothing: Fraction = 0.0
    average: Decay | None = None
    freeze: tuple[str, ...] = ()
    lr_scale: dict[str, NonNegative] = Field(default_factory=dict)
    layer_decay: Share = 1.0
    whiten: str | None = None
    splits: Annotated[tuple[str, ...], Field(min_length=1)] = ("train",)
    validation: Decay = 0.0
    subset: Share = 1.0
    preprocess: Annotated[Fit, _BY_KIND] = Field(default_factory=CenterCrop)
    normalize: Literal["standard", "mean", "none"] | Statistics = "standard"
    augment: tuple[Annotated[Augmentation, _BY_KIND], ...] = ()
    resolution: Annotated[Progressive, _BY_KIND] | None = None
    test_flip: StrictBool = False
    test_shift: Annotated[StrictInt, Field(ge=0, lt=2**31)] = 0
    score_every: Count = 1
    task: Literal["auto", "classification", "segmentation", "multilabel", "regression"] = "auto"
    targets: tuple[str, ...] = ()
    loss: Annotated[Loss, _BY_KIND] | None = None
    class_weights: Literal["equal", "balanced", "sqrt"] | dict[str, NonNegative] = "equal"
    sampling: Literal["shuffle", "balanced"] = "shuffle"
    patience: Count | None = None
    pretrained: str | dict[str, str] | None = None

    def frozen(self) -> tuple[str, ...]:
        """The labels that don't train. A whitening layer's bias does."""
        return (*self.freeze, f"{self.whiten}.weight") if self.whiten else self.freeze

    def images_at_once(self, processes: int = 1) -> int:
        """The most that one forward pass of one process takes."""
        return -(-self.batch // (processes * self.accumulate))


class Preprocessing(Frozen):
    """All that stands between an image file and the network's input."""

    input: tuple[int, int, int]
    fit: Fit
    mean: tuple[float, ...] = (0.0,)  # of values from 0 to 1
    std: tuple[float, ...] = (1.0,)
    # For images of more than 8 bits: the values that become 0 and 1. Without it, pixels have 8 bits.
    range: tuple[float, float] | None = None
    # Runs of format 1 brought every deeper image to 8 bits, whatever that lost.
    coarse: bool = False
