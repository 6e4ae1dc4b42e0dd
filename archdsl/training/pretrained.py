"""Starting from other weights: for the whole network, or for labelled parts of it."""

import os
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..data.samples import listed
from ..diagnostics import error
from ..elaborate import Program
from ..interop.hubs import FORMS, hub_model, is_hub_name
from ..ir import Network
from ..ir.recipe import Preprocessing
from .heads import with_rows_by_name
from .parts import is_under, require_labels
from .run import Run, load_tensors

WHOLE = ""  # the label of the whole network
SHOWN_MISMATCHES = 8


class Pretrained(NamedTuple):
    name: str
    weights: dict[str, Tensor]
    # What the weights were trained with, where the source says.
    preprocessing: Preprocessing | None = None
    task: str | None = None
    classes: tuple[str, ...] = ()


def by_label(given: Any) -> dict[str, str]:
    """From a source, a list of sources that may start with LABEL=, or a dict of them."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [(WHOLE, source) for source in (given if isinstance(given, list | tuple) else [given]) if source]
    found: dict[str, str] = {}
    for label, source in pairs:
        if not (isinstance(label, str) and isinstance(source, str | os.PathLike)):
            raise error("argument", f"pretrained takes files, runs or {FORMS}, and not a {type(source).__name__}")
        # The name of a sweep's run has an equals sign too.
        if not label and isinstance(source, str) and re.match(r"[\w.-]+=.", source) and not os.path.exists(source):
            label, _, source = source.partition("=")
        if label in found:
            raise error("argument", f"there are two sources of pretrained weights for {label or 'the whole network'}")
        found[label] = os.fspath(source)
    return found


def of_recipe(program: Program) -> dict[str, str]:
    """A file that a spec names is looked for beside the spec first."""
    folder = Path(program.sources.main.name).parent
    return {
        label: str(folder / source) if os.path.exists(folder / source) else source
        for label, source in by_label(program.recipe.pretrained).items()
    }


def fetch(source: str) -> Pretrained:
    """`source` is a file, a run or a hub's model."""
    if is_hub_name(source):
        model, preprocessing = hub_model(source, pretrained=True)
        return Pretrained(source, model.state_dict(), preprocessing)
    path = Path(source).expanduser()
    if path.is_dir():
        record = (run := Run.open(path)).record
        return Pretrained(source, run.weights(), record.preprocessing, record.task, record.classes)
    if not path.is_file():
        raise error("weights", f"there is no file or run {source!r}", hint=f"or write one of {FORMS}")
    return Pretrained(source, load_tensors(path)[0] if path.suffix == ".safetensors" else _torch_file(path))


def fetch_all(named: Mapping[str, str], reset: Sequence[str]) -> dict[str, Pretrained]:
    """By label: the whole network's source, and then those of its parts."""
    if reset and not named:
        raise error("argument", "--reset picks layers to leave out of --pretrained, which is not given")
    return {label: fetch(named[label]) for label in sorted(named)}


def leading(sources: Mapping[str, Pretrained], is_overridden: bool) -> Pretrained | None:
    """The source whose preprocessing the run takes."""
    known = [(source, source.preprocessing) for source in sources.values() if source.preprocessing]
    for source, own in known[1:]:
        if (own.mean, own.std) != (known[0][1].mean, known[0][1].std) and not is_overridden:
            message = f"{known[0][0].name} and {source.name} were trained with different normalisations"
            raise error("weights", message, hint="choose one, with --set train.normalize=...")
    return known[0][0] if known else None


def _torch_file(path: Path) -> dict[str, Tensor]:
    hint = "save the weights alone, with torch.save(model.state_dict(), FILE)"
    try:
        found: Any = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, ValueError):
        raise error(
            "weights", f"{path} is damaged, or holds more than tensors and so isn't safe to load", hint=hint
        ) from None
    for key in ("state_dict", "model_state_dict", "model"):
        found = found[key] if isinstance(found, dict) and isinstance(found.get(key), dict) else found
    if not (isinstance(found, dict) and found and all(isinstance(value, Tensor) for value in found.values())):
        raise error("weights", f"{path} doesn't hold a state_dict", hint=hint)
    for wrapper in ("module.", "_orig_mod."):  # DistributedDataParallel and torch.compile
        if all(key.startswith(wrapper) for key in found):
            found = {key.removeprefix(wrapper): value for key, value in found.items()}
    return found


def _for_part(weights: dict[str, Tensor], own: Sequence[str], label: str) -> tuple[dict[str, Tensor], list[str]]:
    """The weights under the network's keys, and the source's layers that lie beyond the end of the part."""
    inside = {key: value for key, value in weights.items() if is_under(key, label)}
    if inside.keys() & set(own):  # they come from a network with the same part
        return inside, []
    children = [key.removeprefix(f"{label}.").partition(".")[0] for key in own]
    layers = {key.rpartition(".")[0] for key in own}
    found, beyond = {}, dict[str, None]()
    for key, value in weights.items():
        child, layer = key.partition(".")[0], f"{label}.{key}".rpartition(".")[0]
        # A part may end in the middle of its last child, as VGG's features do, where those are a plain row.
        is_cut_off = child == children[-1] and key.count(".") == 2 and layer not in layers
        if child not in children or is_cut_off:
            beyond[key.rpartition(".")[0] if is_cut_off else child] = None
        else:
            found[f"{label}.{key}"] = value
    return found, list(beyond)


def _require_fit(own: Mapping[str, Tensor], weights: Mapping[str, Tensor], source: str) -> None:
    problems = {}
    for key in {**own, **weights}:
        if key not in weights and key.endswith("num_batches_tracked"):
            continue
        if key not in weights or key not in own:
            problems[key] = "is not in the network" if key in weights else "is not in the weights"
        elif own[key].shape != weights[key].shape:
            problems[key] = f"is {tuple(weights[key].shape)} in the weights and {tuple(own[key].shape)} in the network"
    if problems:
        lines = [f"\n  {key} {problem}" for key, problem in list(problems.items())[:SHOWN_MISMATCHES]]
        layers = dict.fromkeys(key.rpartition(".")[0] or key for key in problems)
        hint = f"to start those layers afresh, add --reset {' --reset '.join(layers)}" if len(layers) <= 4 else None
        raise error("weights", f"{len(problems)} keys of {source} don't fit the network:{''.join(lines)}", hint=hint)


def load_all(
    model: nn.Module,
    network: Network | None,
    sources: Mapping[str, Pretrained],
    reset: Sequence[str] = (),
    classes: Sequence[str] = (),
) -> list[str]:
    """Load all but the keys under `reset`, and say what was done. Any other difference is an error."""
    state, remarks = model.state_dict(), []
    require_labels(sources.keys() - {WHOLE}, model, "pretrained")
    foreign = [key for source in sources.values() for key in source.weights]
    require_labels((label for label in reset if not any(is_under(key, label) for key in foreign)), model, "--reset")
    for label, source in sources.items():
        own = {key: value for key, value in state.items() if not label or is_under(key, label)}
        weights, beyond = _for_part(source.weights, list(own), label) if label else (source.weights, [])
        # Sources drop the heads that only help in training.
        sides = [side.step.name for side in network.side_outputs] if network else []
        dropped = [name for name in sides if not any(is_under(key, name) for key in weights)]
        fresh = [key for key in {**own, **weights} if any(is_under(key, name) for name in (*reset, *dropped))]
        parts = [other for other in sources if other != label and (not label or is_under(other, label))]
        skipped = {*fresh, *(key for key in {**own, **weights} if any(is_under(key, part) for part in parts))}
        own, weights = ({key: each[key] for key in each if key not in skipped} for each in (own, weights))
        weights, about_head = with_rows_by_name(model, network, weights, source.classes, classes)
        _require_fit(own, weights, source.name)
        model.load_state_dict(weights, strict=False)
        notes = [f"loaded {source.name} into {label}" if label else f"loaded {source.name}"]
        notes += [f"left out its {listed(beyond)}"] if beyond else []
        notes += [f"starting afresh: {', '.join(fresh)}"] if fresh else []
        remarks.append("; ".join([*notes, *about_head]))
    return remarks
