"""Holds an imported spec against its model, before anyone sees it."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_leaves

from ...diagnostics import ArchError, error
from ...elaborate import Sources, elaborate
from ...runtime import build
from .tracing import in_mode

TOLERANCE = 1e-3


def check(text: str, model: nn.Module, shapes: dict[str, tuple[int, ...]]) -> None:
    path = Path("imported.arch")
    try:
        network = elaborate(Sources(path, texts={path: text})).network
    except ArchError as problem:
        first = problem.diagnostics[0]
        step = f", at `{first.span.source_line.strip()}`" if first.span else ""
        raise error("import", f"can't express the model's hierarchy: {first.message}{step}") from None
    with torch.device("meta"):
        ours = build(network)
    state = model.state_dict()
    theirs, own = ({key: tuple(tensor.shape) for key, tensor in each.items()} for each in (state, ours.state_dict()))
    if odd := [key for key in {**theirs, **own} if theirs.get(key) != own.get(key)]:
        reason = (
            "the model never uses it, or shares it with another module"
            if odd[0] not in own
            else "the model stores it otherwise"
        )
        raise error("import", f"can't keep the key {odd[0]} of the state_dict: {reason}")
    random = torch.Generator().manual_seed(0)

    def noise(like: Tensor, *shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(like)

    def shaken(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or (tensor.dim() > 1 and tensor.min() < tensor.max()):
            return tensor
        change = 0.1 * noise(tensor, *tensor.shape)
        return tensor + (change.abs() if tensor.dim() < 2 else change)  # a variance must stay positive

    like = next(model.parameters(), torch.empty(0))
    # Fresh weights hide much: heads start at zero, and signals die without batch statistics. So check both ways.
    for batch, weights in ((1, state), (3, {key: shaken(tensor) for key, tensor in state.items()})):
        inputs, results = [noise(like, batch, *shape) for shape in shapes.values()], []
        for module in (model, ours):
            with in_mode(module, False), torch.no_grad():
                for norm in module.modules():
                    norm.training = batch > 1 and isinstance(norm, nn.modules.batchnorm._BatchNorm)
                copies = {key: tensor.clone() if tensor.dim() < 2 else tensor for key, tensor in weights.items()}
                outputs = tree_leaves(functional_call(module, copies, tuple(x.clone() for x in inputs)))
            results.append(torch.cat([y.flatten().double() for y in outputs if isinstance(y, Tensor)]))
        expected, found = results
        if expected.shape != found.shape or not (found - expected).norm() <= TOLERANCE * expected.norm():
            hint = "it may change a tensor through a view, depend on the batch size, or take other steps in eval mode"
            raise error(
                "import",
                f"the model's trace doesn't give its outputs at batch {batch}, so no spec was written",
                hint=hint,
            )
