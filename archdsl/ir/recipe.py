"""How a network is trained. The fields of each part are the arguments of its function in a `train` block."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, StrictFloat, StrictInt, model_validator

from .frozen import Frozen

Count = Annotated[StrictInt, Field(gt=0, lt=2**31)]
Positive = Annotated[StrictFloat, Field(gt=0)]
NonNegative = Annotated[StrictFloat, Field(ge=0)]
Fraction = Annotated[StrictFloat, Field(ge=0, le=1)]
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


class Triangle(Frozen):
    kind: Literal["triangle"] = "triangle"
    warmup: Extent = 0.2


class Flip(Frozen):
    kind: Literal["flip"] = "flip"


class Translate(Frozen):
    kind: Literal["translate"] = "translate"
    by: Extent


class Cutout(Frozen):
    kind: Literal["cutout"] = "cutout"
    size: Extent


Optimizer = Sgd | AdamW
Schedule = Constant | Steps | Cosine | Triangle
Augmentation = Flip | Translate | Cutout

PARTS: dict[str, type[Frozen]] = {
    part.model_fields["kind"].default: part
    for part in (Sgd, AdamW, Constant, Steps, Cosine, Triangle, Flip, Translate, Cutout)
}


class Recipe(Frozen):
    optimizer: Annotated[Optimizer, Field(discriminator="kind")] = Field(default_factory=AdamW)
    schedule: Annotated[Schedule, Field(discriminator="kind")] = Field(default_factory=lambda: Cosine(warmup=0.05))
    epochs: Count = 10
    batch: Count = 64
    normalize: Literal["standard", "mean", "none"] = "standard"
    augment: tuple[Annotated[Augmentation, Field(discriminator="kind")], ...] = ()
    label_smoothing: Fraction = 0.0
    splits: Annotated[tuple[str, ...], Field(min_length=1)] = ("train",)
