"""What the fast path has made of a model, in words."""

from collections import Counter
from collections.abc import Iterable

from torch import nn

from .any_module import captured_call_of
from .module import fast_path_of, is_hooked
from .plan import Plan
from .runner import Runner
from .snapshot import Snapshot


def runners_of(model: nn.Module) -> Iterable[Runner] | None:
    """None if the model isn't optimised."""
    owner = model if isinstance(model, Snapshot) else fast_path_of(model) or captured_call_of(model)
    return None if owner is None else list(owner.runners)


def latest_plans(model: nn.Module) -> list[Plan | None]:
    """For each graph that has run. None where PyTorch alone was faster."""
    return [list(runner.plans.values())[-1] for runner in runners_of(model) or () if runner.plans]


def _listed(counts: Iterable[Counter[str]]) -> str:
    return ", ".join(f"{name} × {count}" for name, count in sum(counts, Counter[str]()).most_common()) or "nothing"


def explanation(model: nn.Module) -> str:
    title = type(model).__name__
    if runners_of(model) is None:
        return f"{title} is not optimised. Pass it to archdsl.optimize."
    if hooked := [name or title for name, module in model.named_modules() if is_hooked(module)]:
        return f"{title} runs as plain PyTorch while {hooked[0]} has a hook."
    if not (plans := latest_plans(model)):
        return f"Nothing of {title} has been rewritten. That happens when it is first called on a CPU."
    lines = []
    for number, plan in enumerate(plans, 1):
        heading = f"{title}, graph {number} of {len(plans)}" if len(plans) > 1 else title
        if plan is None:
            lines.append(f"{heading}: left to PyTorch, which was faster")
            continue
        lines.append(f"{heading}: {plan.regions} fused {'region' if plan.regions == 1 else 'regions'}")
        lines.append(f"  rewritten: {_listed([plan.fused])}")
        lines.append(f"  left to PyTorch: {_listed([plan.opaque])}")
        if plan.algorithms:
            lines.append(
                f"  passes of convolutions and linear layers: {_listed([plan.algorithms]).replace(', by', ' by')}"
            )
    return "\n".join(lines)
