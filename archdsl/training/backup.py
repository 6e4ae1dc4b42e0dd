"""Undoing a step, and comparing what two steps did."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

# Tensors by name, in groups of like scale, such as "weights".
State = Mapping[str, Mapping[str, Tensor]]

# Of a step's whole change to one group. Atomic adds reorder sums, and Adam scales such noise up to a full step.
TOLERANCE = 0.1


class Backup:
    """A copy of some tensors and of the random state. A large one goes `to_host`, to leave the GPU its memory."""

    def __init__(self, state: Callable[[], State], device: torch.device, to_host: bool = False) -> None:
        self.state, self.device = state, device
        place = torch.device("cpu") if to_host else None
        self.saved = {
            group: {name: tensor.detach().to(place, copy=True) for name, tensor in tensors.items()}
            for group, tensors in state().items()
        }
        self.host_random = torch.get_rng_state()
        self.random = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    @torch.no_grad()
    def restore(self) -> None:
        """In place, since a graph holds the tensors' addresses."""
        for group, tensors in self.state().items():
            for name, tensor in tensors.items():
                if name in self.saved[group]:
                    tensor.copy_(self.saved[group][name])
                else:
                    tensor.zero_()  # an optimiser's state, which its first step makes from zeros
        torch.set_rng_state(self.host_random)
        if self.random is not None:
            torch.get_device_module(self.device).set_rng_state(self.random, self.device)


def difference(start: Backup, expected: Backup) -> str | None:
    """How the live tensors differ from `expected`, if by more than rounding of the way there from `start`."""
    for group, tensors in expected.state().items():
        change = gap = 0.0
        for name, tensor in tensors.items():
            target = expected.saved[group][name].float()
            change += float((target - start.saved[group].get(name, torch.zeros(())).float()).square().sum())
            gap += float((target - tensor.detach().cpu().float()).square().sum())
        # A step that overflows by itself is the trainer's to report.
        if change < torch.inf and not gap <= TOLERANCE**2 * change:
            return f"its {group} differ from an eager step's"
    return None
