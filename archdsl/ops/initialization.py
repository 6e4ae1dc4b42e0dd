"""How a layer's weights start."""

from typing import Annotated, Any, NamedTuple

from .arguments import Rule
from .code import Call, Setting, by_keyword, helper

SCHEMES = ("torch", "xavier", "kaiming", "identity", "partial_identity", "normal", "truncated_normal")
USUAL_STD = 0.02


class Normal(NamedTuple):
    """What `normal(std)` and `truncated_normal(std)` give in a spec."""

    name: str
    std: float


def normal(name: str, std: float = USUAL_STD) -> Normal:
    if not (isinstance(std, int | float) and std > 0):
        raise ValueError
    return Normal(name, float(std))


def _is_start(value: Any) -> bool:
    return type(value) in (int, float, Normal) or value in ("normal", "truncated_normal")


_STARTS = "a number, normal(std) or truncated_normal(std)"
SCHEME = Rule(f"{', '.join(map(repr, SCHEMES[:-2]))}, {_STARTS}", lambda v: _is_start(v) or v in SCHEMES)
Scheme = Annotated[Any, SCHEME]
Start = Annotated[Any, Rule(_STARTS, _is_start)]

INITIALIZER = """
def {name}(layer: nn.Module{parameters}) -> nn.Module:
    {fill}
    if getattr(layer, "bias", None) is not None:
        nn.init.zeros_(layer.bias)
    return layer
"""


def _initializer(name: str, fill: str, parameters: str = "") -> str:
    return helper(INITIALIZER.format(name=name, fill=fill, parameters=parameters))


_SPREAD = ", std: float, mean: float = 0.0"
INITIALIZERS = {
    "kaiming": _initializer("kaiming", 'nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")'),
    "xavier": _initializer("xavier", "nn.init.xavier_uniform_(layer.weight)"),
    "dirac": _initializer("dirac", "nn.init.dirac_(layer.weight, layer.groups)"),
    "eye": _initializer("eye", "nn.init.eye_(layer.weight)"),
    "partial_dirac": _initializer(
        "partial_dirac",
        "for group in layer.weight.detach().chunk(layer.groups):\n        nn.init.dirac_(group[: group.shape[1]])",
    ),
    "partial_eye": _initializer("partial_eye", "nn.init.eye_(layer.weight[: layer.in_features])"),
    "constant": _initializer("filled", "nn.init.constant_(layer.weight, value)", ", value: float"),
    "normal": _initializer("normal", "nn.init.normal_(layer.weight, mean, std)", _SPREAD),
    "truncated_normal": _initializer(
        "truncated_normal", "nn.init.trunc_normal_(layer.weight, mean, std, mean - 2 * std, mean + 2 * std)", _SPREAD
    ),
}


def initialized(layer: Call, init: Any, mean: float = 0.0) -> Call:
    """`layer`, started as `init` says. A normal distribution lies around `mean`."""
    if init in ("normal", "truncated_normal"):
        init = normal(init)
    if isinstance(init, Normal):
        return Call(INITIALIZERS[init.name], layer, Setting("std", init.std, None), Setting("mean", mean, 0.0))
    if not isinstance(init, str):
        return Call(INITIALIZERS["constant"], layer, Setting("value", float(init), None))
    init = init.replace("identity", "eye" if layer.head == "nn.Linear" else "dirac")
    return layer if init == "torch" else Call(INITIALIZERS[init], layer)


def tensor_of(shape: tuple[int, ...], init: Any) -> Call:
    """A new tensor, started as `init` says."""
    if isinstance(init, int | float):
        return Call("torch.full", Setting("shape", shape), Setting("init", float(init)))
    name, std = normal(init) if isinstance(init, str) else init
    empty = Call("torch.empty", Setting("shape", shape))
    if name == "normal":
        return Call("nn.init.normal_", empty, Setting("std", std, None))
    return Call("nn.init.trunc_normal_", empty, *by_keyword("", std=std, a=-2 * std, b=2 * std).parts)
