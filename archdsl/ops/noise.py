"""Ops that draw random numbers."""

from typing import Annotated

from ..ir import Shape
from .activations import Tuned
from .arguments import Flag, Fraction, Number, one_of
from .base import require_maps
from .code import Call, Setting, helper


class Noise(Tuned):
    family = "noise"
    keeps_input = False


class Dropout(Noise, name="dropout"):
    """In training, zeroes each value with probability `p` and scales the rest up. With `maps`, whole maps."""

    def __init__(self, x: Shape, p: Fraction = 0.5, maps: Flag = False) -> None:
        self.shape, self.kept_bytes = x, 0 if maps or not p else 4 * x.values
        self.call = Call(f"nn.Dropout{require_maps('dropout', x)}d" if maps else "nn.Dropout", Setting("p", p))


DROP_PATH = helper('''
class DropPath(nn.Module):
    """In training, zeroes whole samples with probability `p` (stochastic depth)."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p):
            return x
        return x * F.dropout(x.new_ones(x.shape[0], *[1] * (x.ndim - 1)), self.p)
''')


class DropPath(Noise, name="droppath"):
    """In training, zeroes a whole sample with probability `p` and scales the rest up: stochastic depth."""

    def __init__(self, x: Shape, p: Fraction) -> None:
        self.shape, self.call = x, Call(DROP_PATH, Setting("p", p))


RANDN = helper('''
class Randn(nn.Module):
    """Standard normal values in the shape of the input. In eval mode they are zero, unless `always`."""

    def __init__(self, always: bool = False) -> None:
        super().__init__()
        self.always = always

    def forward(self, x: Tensor) -> Tensor:
        return torch.randn_like(x) if self.training or self.always else torch.zeros_like(x)
''')
GAUSSIAN_NOISE = helper("""
class GaussianNoise(nn.Module):
    def __init__(self, std: float, always: bool = False) -> None:
        super().__init__()
        self.std, self.always = std, always

    def forward(self, x: Tensor) -> Tensor:
        return x + self.std * torch.randn_like(x) if self.training or self.always else x
""")
When = Annotated[str, one_of("train", "always")]


class Randn(Noise, name="randn"):
    """Standard normal values in the shape of its input. Outside training they are 0, unless `when = 'always'`."""

    def __init__(self, x: Shape, when: When = "train") -> None:
        self.shape, self.call = x, Call(RANDN, Setting("always", when == "always", False))


class GaussianNoise(Noise, name="noise"):
    """Adds normal noise of deviation `std`: in training, or with `when = 'always'` also outside it."""

    def __init__(self, x: Shape, std: Number, when: When = "train") -> None:
        self.shape, self.call = x, Call(GAUSSIAN_NOISE, Setting("std", std), Setting("always", when == "always", False))
