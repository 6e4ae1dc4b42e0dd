"""The names that steps take in the compiled module."""

import keyword
import re

from ..diagnostics import error, suggest
from ..ir import Output, Path, Step, steps_of
from .budget import Budget

MAX_LENGTH = 200
# The public attributes of nn.Sequential. A submodule with one of these names would be hidden by it.
TAKEN_BY_TORCH = frozenset(
    """T_destination add_module append apply bfloat16 buffers call_super_init children compile cpu cuda double
    dump_patches eval extend extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half
    insert ipu load_state_dict modules mtia named_buffers named_children named_modules named_parameters parameters
    pop register_backward_hook register_buffer register_forward_hook register_forward_pre_hook
    register_full_backward_hook register_full_backward_pre_hook register_load_state_dict_post_hook
    register_load_state_dict_pre_hook register_module register_parameter register_state_dict_post_hook
    register_state_dict_pre_hook requires_grad_ set_extra_state set_submodule share_memory state_dict to to_empty
    train training type xpu zero_grad""".split()  # noqa: SIM905
)
# Its private ones, which vary from release to release, and ours.
PRIVATE_TO_TORCH = re.compile(
    r"__.*|_(apply|buffers|modules|parameters|version|fast_path)|_(.*_)?(hooks?|impl|dict|buffers_set|parallel)(_.*)?"
    r"|_(get|named|slow)_.*"
)


def check_label(label: str) -> None:
    if not label or len(label) > MAX_LENGTH:
        reason = f"a label has 1 to {MAX_LENGTH} characters"
    elif "." in label:
        reason = "a dot separates the levels of a checkpoint's keys"
    elif not label.isprintable():
        reason = "it holds a control character"
    elif keyword.iskeyword(label):
        reason = "it is a Python keyword"
    elif label in TAKEN_BY_TORCH or PRIVATE_TO_TORCH.fullmatch(label):
        reason = "PyTorch's modules use that name themselves"
    else:
        return
    raise error("label", f"{label[:MAX_LENGTH]!r} can't be a label: {reason}")


def steps_inside(outer: Step, budget: Budget) -> dict[str, Step]:
    """By their names under `outer`, less those that run only in training."""
    found: dict[str, Step] = {}
    pending = list(steps_of(outer))
    for step in pending:
        budget.spend()
        if not (step.reused and not outer.reused) and not (isinstance(step, Output) and step.only_in_training):
            pending += steps_of(step)
            if not isinstance(step, Output) and len(step.path) > len(outer.path):
                found.setdefault(".".join(step.path[len(outer.path) :]), step)
    return found


def find_inside(steps: dict[str, Step], name: str, owner: str) -> Step:
    if name not in steps:
        hint = suggest(name, steps) or suggest(name, (other for other in steps if "." not in other))
        raise error("unknown-label", f"{owner} has no step {name!r}", hint=hint)
    return steps[name]


class Namespace:
    """The submodule names under one path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.taken: set[Path] = set()
        self.holders: set[Path] = set()

    def claim(self, *parts: str) -> Path:
        """With several parts, all but the last name holders, which other steps may share."""
        holders = {parts[:end] for end in range(1, len(parts))}
        if parts in self.taken or parts in self.holders or holders & self.taken:
            hint = 'in a loop, put the counter in the label: "name{i}"'
            raise error("duplicate", f"two steps here are called {'.'.join(parts)!r}", hint=hint)
        self.taken.add(parts)
        self.holders |= holders
        return (*self.path, *parts)


class Place:
    """Where new steps go. In a branch, positions count under the branch while labels go further out."""

    def __init__(self, path: Path, labels: Namespace | None = None) -> None:
        self.positions = Namespace(path)
        self.labels = labels or self.positions
        self.steps: list[Step] = []
        self.count = 0

    def claim(self, label: Path = ()) -> Path:
        self.count += 1
        return self.labels.claim(*label) if label else self.positions.claim(str(self.count - 1))


class LonePlace(Place):
    """A branch of one step, which needs no group around it and so takes the branch's own name."""

    def claim(self, label: Path = ()) -> Path:
        return self.positions.path
