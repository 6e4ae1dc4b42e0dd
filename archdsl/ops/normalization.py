"""Ops that rescale by statistics."""

from math import prod

from ..diagnostics import error
from ..ir import Shape
from .arguments import Axes, Axis, Count, Flag, Fraction, Number, Positive, axes_of, axis_of
from .base import Op, mixing, require_channels_first, require_maps
from .code import Call, Setting, by_keyword, function_module, helper, width
from .initialization import Start, initialized


class Norm(Op):
    family = "norm"
    call: Call
    init: Start = 1

    def start_scale(self, init: Start) -> None:
        if init != 1 and not self.parameters:
            raise error("argument", f"init sets the scale, and this {self.name} learns none")
        self.init = init

    def module(self) -> Call:
        return self.call if self.init == 1 else initialized(self.call, self.init, mean=1.0)


class BatchNorm(Norm, name="batchnorm"):
    """Batch normalisation of each channel."""

    output_is_scratch = True

    def __init__(
        self, x: Shape, eps: Positive = 1e-5, momentum: Fraction = 0.1, affine: Flag = True, init: Start = 1
    ) -> None:
        channels = require_channels_first("batchnorm", x)
        self.shape, self.parameters, self.buffers = x, 2 * channels if affine else 0, 2 * channels + 1
        self.start_scale(init)
        settings = Setting("eps", eps, 1e-5), Setting("momentum", momentum, 0.1), Setting("affine", affine, True)
        self.call = Call(f"nn.BatchNorm{max(1, x.rank - 1)}d", width("channels", channels), *settings)


class GroupNorm(Norm, name="groupnorm"):
    """Normalises each of `num_groups` groups of channels over the whole sample."""

    def __init__(self, x: Shape, num_groups: Count, eps: Positive = 1e-5, affine: Flag = True, init: Start = 1) -> None:
        channels = require_channels_first("groupnorm", x)
        if channels % num_groups or x.values == num_groups:
            raise error(
                "argument", f"{x} can't be split into {num_groups} equal groups of channels, of 2 or more values"
            )
        self.shape, self.parameters, self.gathers_statistics = x, 2 * channels if affine else 0, bool(x.size)
        self.start_scale(init)
        settings = Setting("eps", eps, 1e-5), Setting("affine", affine, True)
        self.call = Call("nn.GroupNorm", Setting("groups", num_groups), width("channels", channels), *settings)


class InstanceNorm(Norm, name="instancenorm"):
    """Normalises each map on its own."""

    gathers_statistics = True

    def __init__(self, x: Shape, eps: Positive = 1e-5, affine: Flag = False, init: Start = 1) -> None:
        rank = require_maps("instancenorm", x)
        if prod(x.size) == 1:
            raise error("too-small", f"instancenorm needs more than one position, but its input is {x}")
        self.shape, self.parameters = x, 2 * x.dims[0] if affine else 0
        self.start_scale(init)
        settings = Setting("eps", eps, 1e-5), Setting("affine", affine, False)
        self.call = Call(f"nn.InstanceNorm{rank}d", width("channels", x.dims[0]), *settings)


AXIS_LAYER_NORM = helper('''
class AxisLayerNorm(nn.LayerNorm):
    """A layer norm over an axis that is not the last."""

    def __init__(self, channels: int, dim: int, **options) -> None:
        super().__init__(channels, **options)
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(self.dim, -1)).movedim(-1, self.dim)
''')


class LayerNorm(Norm, name="layernorm"):
    """Normalises over one axis, or over a list of the last few."""

    def __init__(
        self,
        x: Shape,
        axis: Axes = -1,
        eps: Positive = 1e-5,
        elementwise_affine: Flag = True,
        bias: Flag = True,
        init: Start = 1,
    ) -> None:
        axes = axes_of(-1 if axis is None else axis, x)
        dims = x.keeping(axes).dims
        self.shape, self.dims = x, dims
        if elementwise_affine:
            self.parameters = 2 * prod(dims) if bias else prod(dims)
        self.start_scale(init)
        self.gathers_statistics, self.carries = True, mixing(x, *axes)
        size = width("channels", dims[0]) if len(dims) == 1 else Setting("size", dims)
        settings = (
            Setting("eps", eps, 1e-5),
            Setting("elementwise_affine", elementwise_affine, True),
            Setting("bias", bias, True),
        )
        if axes and axes == list(range(axes[0], x.rank)):
            self.call = Call("nn.LayerNorm", size, *settings)
        elif len(axes) == 1:
            self.call = Call(AXIS_LAYER_NORM, size, Setting("dim", axes[0] + 1, None), *settings)
        else:
            raise error("argument", f"layernorm takes one axis of {x}, or the last few")

    def weight_shapes(self) -> object:
        return self.name, self.dims, self.parameters


class RmsNorm(Norm, name="rmsnorm"):
    """Divides by the root mean square along the last axis."""

    def __init__(self, x: Shape, eps: Positive = 1e-6, elementwise_affine: Flag = True, init: Start = 1) -> None:
        last = axis_of(-1, x)
        self.shape, self.parameters = x, x.dims[last] if elementwise_affine else 0
        self.start_scale(init)
        self.gathers_statistics, self.carries = True, mixing(x, last)
        settings = Setting("eps", eps, None), Setting("elementwise_affine", elementwise_affine, True)
        self.call = Call("nn.RMSNorm", width("channels", x.dims[last]), *settings)


class LocalResponseNorm(Norm, name="local_response_norm"):
    """AlexNet's normalisation across `size` neighbouring channels."""

    def __init__(self, x: Shape, size: Count, alpha: Number = 1e-4, beta: Number = 0.75, k: Number = 1.0) -> None:
        require_maps(self.name, x)
        settings = Setting("alpha", alpha, 1e-4), Setting("beta", beta, 0.75), Setting("k", k, 1.0)
        self.shape, self.call = x, Call("nn.LocalResponseNorm", Setting("size", size), *settings)


NORMALIZE = function_module(
    "Normalize", "F.normalize(x, self.p, self.dim, self.eps)", p="float", dim="int", eps="float"
)


class Normalize(Norm, name="normalize"):
    """Divides by the p-norm along an axis, by default the channels."""

    def __init__(self, x: Shape, p: Positive = 2, axis: Axis = None, eps: Positive = 1e-12) -> None:
        self.shape, self.p, self.axis, self.eps = x, p, axis_of(axis, x), eps
        self.gathers_statistics, self.carries = True, mixing(x, self.axis)
        self.call = by_keyword(NORMALIZE, p=p, dim=self.axis + 1, eps=eps)
