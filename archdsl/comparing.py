"""Whether two modules compute the same thing, judged tensor by tensor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves_with_path

Results = dict[str, Tensor | None]
Pass = Callable[[Sequence[Tensor]], Results]

# The inputs are moved by this share of themselves to see how far rounding alone may move each result.
NUDGE = 2e-6
NOISE_FACTOR = 5
ATTEMPTS = 3


def outputs_of(returned: Any) -> Results:
    """The tensors in whatever a module returned, by a name fit for a message."""
    leaves = tree_leaves_with_path(returned)
    return {f"output{keystr(path)}": leaf for path, leaf in leaves if isinstance(leaf, Tensor)}


def results_of(model: nn.Module, inputs: Sequence[Tensor], forward: Callable[..., Any] | None = None) -> Results:
    """The outputs, each parameter's gradient and the buffers after one pass. The buffers are then put back."""
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    outputs = outputs_of((forward or model)(*inputs))
    results: Results = {name: y.detach() for name, y in outputs.items() if y is not None}
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    ends = [y for y in outputs.values() if y is not None and y.requires_grad]
    if trained and ends:
        directions = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in ends]
        gradients = torch.autograd.grad(ends, list(trained.values()), directions, allow_unused=True)
        results |= {f"the gradient of {name}": gradient for name, gradient in zip(trained, gradients, strict=True)}
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            results[name] = buffer.clone()
            if name in before and before[name].shape == buffer.shape and not buffer.equal(before[name]):
                buffer.copy_(before[name])
    return results


@torch.no_grad()
def _distance(a: Tensor, b: Tensor) -> float:
    """Infinite unless the two have their infinities and NaNs in the same places."""
    distance = float(torch.dist(a.float(), b.float()))
    if distance < torch.inf:
        return distance
    if not a.isfinite().equal(b.isfinite()):
        return torch.inf
    return float(torch.dist(a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0)))


@torch.no_grad()
def differences(
    found: Results, expected: Results, tolerance: float, noise: Mapping[str, float] | None = None
) -> dict[str, str]:
    """Each result that is further from the expected one than `tolerance` of its size plus its `noise`, in words."""
    problems = {}
    for name in {**expected, **found}:
        ours, theirs = found.get(name), expected.get(name)
        if ours is None or theirs is None:
            if ours is not theirs:
                problems[name] = f"{name} is {'missing' if ours is None else 'not expected'}"
        elif ours.shape != theirs.shape:
            problems[name] = f"{name} has the shape {tuple(ours.shape)}, and not {tuple(theirs.shape)}"
        else:
            distance, size = _distance(ours, theirs), float(theirs.float().nan_to_num(0, 0, 0).norm())
            if distance > tolerance * size + (noise or {}).get(name, 0):
                problems[name] = f"{name} differs by {distance / max(size, 1e-30):.2%}"
    return problems


def _noise(expected: Results, nudged: Results) -> dict[str, float]:
    pairs = ((name, tensor, nudged.get(name)) for name, tensor in expected.items())
    return {name: NOISE_FACTOR * _distance(a, b) for name, a, b in pairs if a is not None and b is not None}


def _shaken(inputs: Sequence[Tensor], share: float, generator: torch.Generator) -> list[Tensor]:
    def shake(x: Tensor) -> Tensor:
        return x * (1 + share * torch.randn(x.shape, generator=generator, device="cpu").to(x))

    return [shake(x) if x.is_floating_point() else x for x in inputs]


def lasting_difference(ours: Pass, theirs: Pass, inputs: Sequence[Tensor], tolerance: float) -> str | None:
    """The first result on which two passes differ by more than rounding can explain, if there is one.

    Rounding flips a ReLU now and then, and a gradient that should be zero is all rounding. So a result may move as far
    as a nudge of the inputs moves it, and it counts as wrong only if it is wrong again on other inputs.
    """
    generator = torch.Generator().manual_seed(0)
    suspects: dict[str, str] = {}
    for attempt in range(ATTEMPTS):
        given = _shaken(inputs, 0.1, generator) if attempt else inputs
        expected = theirs(given)
        found = ours(given)
        problems = differences(found, expected, tolerance)
        if problems:
            noise = _noise(expected, theirs(_shaken(given, NUDGE, generator)))
            problems = differences(found, expected, tolerance, noise)
        suspects = {name: problem for name, problem in problems.items() if name in suspects or not attempt}
        if not suspects:
            return None
    return next(iter(suspects.values()))
