"""The table of rules, by the target of a node."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F


class Rule(NamedTuple):
    lower: Callable[..., Any]
    opens: bool  # whether it is worth starting a region for, on tensors that are all there


RULES: dict[Any, Rule] = {}


def spellings(name: str) -> list[Any]:
    """Every target by which a graph may call an op: as a method, or as a function of one of these modules."""
    return [name, *(getattr(module, name) for module in (torch, F, operator, torch.Tensor) if hasattr(module, name))]


def rule(*targets: Any, opens: bool = False) -> Callable[[Any], Any]:
    """A string stands for all its spellings."""

    def register(lower: Any) -> Any:
        for target in targets:
            RULES.update(dict.fromkeys(spellings(target) if isinstance(target, str) else [target], Rule(lower, opens)))
        return lower

    return register
