"""An exponential moving average of a model's weights and running statistics."""

import copy

import torch
from torch import nn


class Average:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay = copy.deepcopy(model).eval(), decay
        self.ours, self.theirs = (
            # A tied tensor has several keys, and must move once.
            [x.detach() for x in dict.fromkeys(module.state_dict(keep_vars=True).values()) if x.is_floating_point()]
            for module in (self.model, model)
        )

    def update(self, step: int) -> None:
        # The early decay is lower, or a short run would end as mostly its random start.
        torch._foreach_lerp_(self.ours, self.theirs, 1 - min(self.decay, step / (step + 9)))
