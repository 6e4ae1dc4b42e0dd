"""The model's state_dict: which module owns what, what is tied, and what is never read."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...ops.literals import MAX_PACKED
from .flow import Flow, Spare
from .values import Stored, literal_of

# A batch norm's other tensors, which come with its running mean.
STATISTICS = ("running_var", "num_batches_tracked")
LARGEST_STORED = 60_000  # characters; a larger buffer is left to the checkpoint


def is_inside(path: str, outer: str) -> bool:
    return path.startswith(f"{outer}.") or not outer


def outwards(path: str) -> Iterator[str]:
    """The paths of the modules around `path`, innermost first, without the model itself."""
    while path := path.rpartition(".")[0]:
        yield path


def _exactly(tensor: Tensor) -> dict[str, Any] | None:
    """The arguments of a `constant` with these values, if they are few enough for a spec."""
    arguments = literal_of(tensor, whole=False) if tensor.numel() <= MAX_PACKED else None
    return arguments if arguments and len(str(arguments["values"])) <= LARGEST_STORED else None


def _kind_of(key: str, tensor: Tensor) -> tuple[str, torch.Size]:
    """The same for a tensor and its equals in other blocks."""
    return re.sub(r"\d+", "", key), tensor.shape


class Weights:
    """A module or a tensor with several names goes by its first."""

    def __init__(self, model: nn.Module) -> None:
        self.state = {
            key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)
        }
        self.modules = dict(model.named_modules(remove_duplicate=False))
        first: dict[Any, str] = {}
        self.names = {path: first.setdefault(each, path) for path, each in (self.modules | self.state).items()}
        self.keys_under = defaultdict(set)
        self.kinds = defaultdict(list)
        for key, tensor in self.state.items():
            self.kinds[_kind_of(key, tensor)].append(tensor)
            for path in outwards(key):
                self.keys_under[path].add(key)
        self.trains = any(tensor.requires_grad for tensor in self.state.values())
        self.users: dict[str, list[fx.Node]] = defaultdict(list)
        self.sources: dict[str, int] = {}  # in the flow

    def stored(self, key: str, placeholder: fx.Node) -> Stored:
        key, tensor = self.names[key], self.state[key]
        self.users[key] += placeholder.users
        # A model that is frozen whole was only made ready for inference.
        learns = isinstance(tensor, nn.Parameter) and (tensor.requires_grad or not self.trains)
        return Stored(key, tuple(tensor.shape), tensor, learns and tensor.is_floating_point())

    def source_of(self, stored: Stored) -> tuple[str, dict[str, Any]]:
        """The op that holds a stored tensor, and its arguments."""
        if not stored.learns:
            if arguments := _exactly(stored.tensor):
                return "constant", {**arguments, "stored": True}
            return "loaded", {"shape": tuple(stored.tensor.shape)}
        # How it was initialised isn't known, so start it with the mean and spread that its kind has now.
        values = torch.stack(self.kinds[_kind_of(stored.key, stored.tensor)]).detach().float()
        mean, std = (float(f"{value:.2g}") for value in (values.mean(), values.std(correction=0)))
        start = {"init": 0.0 if abs(mean) < std / 2 else mean, "std": std if std > 1e-4 * abs(mean) else 0.0}
        return "param", {"shape": tuple(stored.tensor.shape), **start}

    def owner(self, slots: dict[str, Any]) -> str | None:
        if not slots or not all(isinstance(x, Stored) and x.dims == x.tensor.shape for x in slots.values()):
            return None
        path = next(iter(slots.values())).key.rpartition(".")[0]
        names = [*slots, *(STATISTICS if "running_mean" in slots else ())]
        is_whole = self.keys_under[path] == {f"{path}.{name}" for name in names}
        uses = {
            (user.target, str(user.args[1:]), str(user.kwargs)) for x in slots.values() for user in self.users[x.key]
        }
        return path if is_whole and len(uses) == 1 and all(x.key == f"{path}.{n}" for n, x in slots.items()) else None

    def spares(self, flow: Flow) -> list[Spare]:
        """A step for each key that the flow's items don't hold."""
        held = {item.path for item in flow.items}
        spares = []
        for key, tensor in self.state.items():
            if self.names[key] != key:
                # The outermost module that is another's second name stands for all its keys.
                name = next((path for path in [*outwards(key)][::-1] if self.names.get(path, path) != path), key)
                shared = next((path for path in outwards(name) if is_inside(self.names[name], path)), "")
                names = {"name": name, "of": self.names[name]}
                spare = Spare("alias", names, f"{shared}.alias".removeprefix("."))
                if spare not in spares:
                    spares.append(spare)
            elif held.isdisjoint([key, *outwards(key)]):
                arguments: dict[str, Any] = {
                    "shape": tuple(tensor.shape),
                    "buffer": not isinstance(tensor, nn.Parameter),
                }
                if arguments["buffer"] and tensor.numel():  # the model may need its values, if it loads the spec's
                    arguments["values"] = (_exactly(tensor) or {}).get("values", 0)
                spares.append(Spare("unused", arguments, key))
        return spares
