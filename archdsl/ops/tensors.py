"""Tensors that belong to the network and not to a layer."""

from typing import Annotated

from ..ir import Shape, dims_text
from ..ir.shape import OTHER
from .arguments import Flag, Ints, Number, Rule, is_extent
from .base import Op
from .code import Call, Setting, helper
from .initialization import Start, tensor_of

Dims = Annotated[Ints, Rule("a list of whole numbers above 0", is_extent)]

NOISY = helper("""
def noisy(mean: Tensor, std: float) -> Tensor:
    return mean + std * torch.randn_like(mean)
""")


class Param(Op, name="param"):
    """A free parameter, stored under its label. It starts at `init`, plus normal noise of deviation `std`.

    If it has one more axis than the current tensor and that is 1 long, that axis stands for the batch.
    With `learn = false` it is a buffer, which is stored but not trained.
    """

    family = "linear"
    is_module, is_view, keeps_input, reads_input = False, True, False, False

    def __init__(self, x: Shape, shape: Dims, init: Start = 0.0, std: Number = 0.0, learn: Flag = True) -> None:
        self.stored = (shape,) if isinstance(shape, int) else shape
        self.init, self.std, self.learn = init, std, learn
        dims = self.stored[1:] if len(self.stored) == x.rank + 1 and self.stored[0] == 1 else self.stored
        self.shape = Shape(dims, x.roles if len(dims) == x.rank else OTHER * len(dims))
        self.parameters, self.buffers = (self.shape.values, 0) if learn else (0, self.shape.values)

    def module(self) -> Call:
        values = tensor_of(self.stored, self.init)
        values = Call(NOISY, values, Setting("std", self.std)) if self.std else values
        return Call("nn.Parameter" if self.learn else "nn.Buffer", values)

    def use(self, module: str, x: str) -> str:
        return f"{module}.expand({x}.shape[0]{', -1' * self.shape.rank})"

    def weight_shapes(self) -> object:
        return self.name, self.stored

    def caption(self) -> str:
        return f"param {dims_text(self.stored, '×')}"
