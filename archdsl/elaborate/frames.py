"""What the steps of one block call can refer to."""

from typing import Any, NamedTuple

from ..diagnostics import error, suggest
from ..ir import Step
from ..syntax import Node
from .budget import Budget
from .labels import find_inside, steps_inside
from .tensors import LOST
from .values import AlreadyReportedError, Scope


class Labelled(NamedTuple):
    """A labelled step, with what it takes to apply it again."""

    output: int
    step: Step | None = None
    node: Node | None = None
    scope: Scope | None = None
    scheme: Any = "torch"


class Frame:
    """The labels of one call of a block so far, and its `init`. While a step is reused, there is no `in`."""

    def __init__(self, labels: dict[str, Labelled], scheme: Any) -> None:
        self.labels, self.scheme = labels, scheme

    def find(self, label: str, budget: Budget) -> Labelled:
        """For `encoder.layer3`, that step of the one labelled `encoder`."""
        if label in self.labels:
            return self.labels[label]
        if "in" not in self.labels:
            raise error("reuse", f"this step can't be reused, because it refers to {label!r} outside itself")
        owner = label
        while owner := owner.rpartition(".")[0]:
            if outer := self.labels.get(owner):
                if outer.output == LOST:
                    raise AlreadyReportedError
                steps = steps_inside(outer.step, budget) if outer.step else {}
                return Labelled(find_inside(steps, label.removeprefix(f"{owner}."), owner).output)
        hint = suggest(label, self.labels)
        raise error("unknown-label", f"no earlier step in this block is labelled {label!r}", hint=hint)
