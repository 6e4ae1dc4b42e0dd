"""A network as nested steps. Tensors are numbered, and `Network.shapes` gives the shape of each."""

from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import InstanceOf

from ..diagnostics import Span
from .frozen import Frozen
from .shape import Shape

Path = tuple[str, ...]


class Step(Frozen):
    path: Path  # the submodule's name; a reused step has the path of its first use
    inputs: tuple[int, ...]
    output: int
    span: InstanceOf[Span]
    labelled: bool = False
    reused: bool = False

    @property
    def name(self) -> str:
        return ".".join(self.path)


class Layer(Step):
    """One op."""

    op: str
    arguments: dict[str, Any]
    follows_sizes: bool = False  # an argument is read from the lengths of `inputs` at run time
    takes_classes: tuple[str, ...] = ()  # the arguments that the network's `classes` sets

    @property
    def operands(self) -> tuple[int, ...]:
        """The inputs whose values it reads, and not only their lengths."""
        return self.inputs[:1] if self.follows_sizes else self.inputs


class Group(Step):
    """Steps in order: braces, a branch of a merge, or the call of a block."""

    steps: tuple[Step, ...]
    block: str | None = None
    arguments: dict[str, int | float] = {}  # noqa: RUF012 (pydantic copies it); the block's numeric arguments


class Merge(Step):
    """Branches from one tensor, and the layer that joins their outputs."""

    branches: tuple[Step, ...]
    layer: Layer


class Output(Step):
    """A side output: `step` runs on the current tensor, which then goes on as it was."""

    step: Step
    key: str
    weight: float  # of its loss
    only_in_training: bool


MAIN = "output"


class Network(Frozen):
    name: str
    inputs: dict[str, int]
    outputs: dict[str, int]  # MAIN first
    shapes: tuple[InstanceOf[Shape], ...]
    body: Group
    computes_with_classes: bool = False  # more depends on `classes` than the layers' `takes_classes` say

    @property
    def side_outputs(self) -> list[Output]:
        return [step for step in walk(self.body) if type(step) is Output] if len(self.outputs) > 1 else []

    @property
    def ends(self) -> list[str]:
        """The shapes of the inputs, and of the outputs, in words."""
        return [" and ".join(str(self.shapes[x]) for x in end.values()) for end in (self.inputs, self.outputs)]

    @property
    def input_shape(self) -> Shape:
        return self.shapes[self.body.inputs[0]]

    @property
    def output_shape(self) -> Shape:
        return self.shapes[self.body.output]


def steps_of(step: Step) -> tuple[Step, ...]:
    """The steps directly inside `step`, in execution order."""
    if type(step) is Group:  # isinstance is slow on pydantic's models
        return step.steps
    if type(step) is Merge:
        return (*step.branches, step.layer)
    return (step.step,) if type(step) is Output else ()


def walk(step: Step) -> Iterator[Step]:
    """`step` and every step inside it, outer ones first and layers in execution order."""
    pending = [step]
    while pending:
        step = pending.pop()
        yield step
        pending += reversed(steps_of(step))


def layers_of(step: Step) -> Iterator[Layer]:
    return (inner for inner in walk(step) if type(inner) is Layer)


def unused_layers(network: Network, outputs: Iterable[int]) -> list[Layer]:
    """The layers that none of `outputs` depends on, in execution order."""
    needed, unused = set(outputs), []
    for layer in reversed(list(layers_of(network.body))):
        if layer.output in needed:
            needed.update(layer.inputs)
        else:
            unused.append(layer)
    return unused[::-1]
