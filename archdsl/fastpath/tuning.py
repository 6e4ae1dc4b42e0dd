"""Chooses between equivalent algorithms to compute something by timing them, and remembers the choice on disk."""

import hashlib
import json
import platform
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch.utils._pytree import tree_leaves

from ..support.files import cache_folder, write_text

Trials = Mapping[str, Callable[[], object]]

ROUNDS = 3
LOCK_SECONDS = 2  # after this the choice holds for this process alone
LEAST_SECONDS = 0.02
HOPELESS = 1.5  # a candidate this many times slower than the best is not timed again
MARGIN = 1.03  # the first candidate stands unless another beats it by more than noise


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}"


@cache
def _file(device: torch.device) -> Path:
    from llvmlite.binding import get_host_cpu_name

    code = b"".join(
        path.read_bytes()
        for package in ("fastpath", "kernels")
        for path in sorted((Path(__file__).parents[1] / package).rglob("*.py"))
    )
    identity = f"{hardware(device)} {get_host_cpu_name()} {torch.__version__}".encode()
    return cache_folder("plans") / f"{hashlib.sha256(identity + code).hexdigest()[:16]}.json"


def _stored(device: torch.device) -> dict[str, str]:
    try:
        stored = dict(json.loads(_file(device).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return {}
    # A damaged entry may still be valid JSON, so each has a checksum.
    return {
        key: entry[0]
        for key, entry in stored.items()
        if isinstance(entry, list) and entry and entry == _entry(key, entry[0])
    }


def _entry(key: str, choice: str) -> list[object]:
    return [choice, zlib.crc32(f"{key}{choice}".encode(errors="replace"))]


choices = cache(_stored)
_used: set[str] = set()


def snapshot(device: torch.device) -> dict[str, dict[str, str]]:
    """The choices in use. They change the rounding, so a run that resumes exactly must `restore` them."""
    return {_file(device).stem: {key: choice for key, choice in choices(device).items() if key in _used}}


def restore(saved: dict[str, dict[str, str]], device: torch.device) -> None:
    own = saved.get(_file(device).stem, {})
    choices(device).update(own)
    _used.update(own)


def choose(key: str, device: torch.device, trials: Callable[[], Trials], margin: float = MARGIN) -> str:
    """The name of the fastest of `trials`, which are made and timed only if `key` is new on this hardware."""
    key = f"{key}, {torch.get_num_threads()} threads"
    known = choices(device)
    _used.add(key)
    if key not in known:
        known |= _stored(device) | known  # another process may have timed it since
    if key not in known:
        # The caller may be inside any of these, and must not notice that anything ran.
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        ):
            known[key] = fastest(trials(), device, margin)
        # The first process to store a choice wins, so that a seed means the same in all that follow.
        with suppress(OSError), FileLock(_file(device).with_suffix(".lock"), LOCK_SECONDS):
            stored = _stored(device)
            known[key] = stored.setdefault(key, known[key])
            write_text(_file(device), json.dumps({key: _entry(key, choice) for key, choice in stored.items()}))
    return known[key]


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def fastest(trials: Trials, device: torch.device, margin: float) -> str:
    if len(trials) == 1:
        return next(iter(trials))
    for work in trials.values():
        work()  # compiles, and touches memory
    best = dict.fromkeys(trials, float("inf"))
    rounds, start = 0, time.perf_counter()
    while len(best) > 1 and (rounds < ROUNDS or time.perf_counter() - start < LEAST_SECONDS):
        best = {name: min(time, seconds(trials[name], device)) for name, time in best.items()}
        rounds += 1
        # One quick run can be an unlucky one, so only slow ones are judged at first sight.
        if rounds > 1 or min(best.values()) > LEAST_SECONDS:
            best = {name: time for name, time in best.items() if time < HOPELESS * min(best.values())}
    first = next(iter(trials))
    return min(best, key=lambda name: best[name] / (margin if name == first else 1))


def power_of_two(count: int) -> int:
    """Sizes up to the same power of two share a choice."""
    return 1 << (count - 1).bit_length()


def precision(device: torch.device) -> str:
    kind = device.type
    return str(torch.get_autocast_dtype(kind)).removeprefix("torch.") if torch.is_autocast_enabled(kind) else "float32"


def with_backward(forward: Callable[[], Any], inputs: list[torch.Tensor]) -> Callable[[], object]:
    """A trial of `forward`, and of its backward pass if gradients are on."""
    wanted = [tensor for tensor in inputs if tensor.requires_grad] if torch.is_grad_enabled() else []

    def trial() -> None:
        ends = [y for y in tree_leaves(forward()) if isinstance(y, torch.Tensor) and y.requires_grad]
        if wanted and ends:
            with torch.autocast(ends[0].device.type, enabled=False):
                torch.autograd.grad(ends, wanted, [y.detach() for y in ends], allow_unused=True)

    return trial
