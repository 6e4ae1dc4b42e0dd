"""The CPU's side of the functions that the GPU offers too."""

from torch import Tensor

from . import pointwise
from .mixture import dots, mix, spread
from .pointwise import Stages
from .pointwise import forward as project
from .statistics import coefficients, finish, measure

__all__ = ["coefficients", "dots", "finish", "measure", "mix", "project", "project_backward", "spread"]


def project_backward(
    dy: Tensor,
    pieces: list[Tensor],
    table: Tensor,
    from_batch: bool,
    stages: Stages,
    weight: Tensor | None,
    has_bias: bool,
    gradient: Tensor,
    adds: bool,
) -> list[Tensor | None]:
    return pointwise.backward(dy, None, pieces, table, from_batch, stages, weight, has_bias, gradient, adds)
