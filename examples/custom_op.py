"""An op of one's own: generalised-mean pooling, with a learned power."""

from pathlib import Path

import torch

import archdsl
from archdsl.ir import Shape
from archdsl.ops import Call, Op, Setting, helper

# This source goes into each compiled file that uses the op. `torch`, `nn`, `F` and `Tensor` are imported there.
GEM = helper("""
class GeM(nn.Module):
    def __init__(self, power: float) -> None:
        super().__init__()
        self.power = nn.Parameter(torch.tensor(power))

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(min=1e-6).pow(self.power).flatten(2).mean(2).pow(1 / self.power)
""")


class Gem(Op, name="gem"):
    """The generalised mean of each map."""

    family = "pool"
    parameters = 1
    mixes_positions = True

    def __init__(self, x: Shape, power: float = 3.0) -> None:
        self.shape, self.power = Shape.of_maps(x.dims[0]), float(power)

    def module(self) -> Call:
        return Call(GEM, Setting("power", self.power))


if __name__ == "__main__":
    Path("gem.arch").write_text("network Net(input = 3x32x32) { conv(8, 3) -> relu -> gem(4) -> linear(10) }")
    print(archdsl.analyze("gem.arch"))
    print(archdsl.load("gem.arch")(torch.randn(2, 3, 32, 32)).shape)
