"""Timing the fast path beside plain PyTorch. docs/performance.md has the method."""

import copy
import os
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..diagnostics import error
from ..fastpath import disagreement, fast_path_of, optimized, tuning
from ..fastpath.cuda_graph import EAGER_STEPS, Captured
from ..ir import Network
from ..kernels.cpu.launch import release_scratch
from ..runtime import build, joined
from ..training.hardware import advising_on_memory, autocast, choose_device, precision_named, tuned_process

OURS = "archdsl"
LEAST_ROUNDS, LEAST_SECONDS = 5, 4.0
# Each turn is this long at least, so that a quick step is timed with its own weights in the cache.
TURN_SECONDS = 0.05

Work = Callable[[], object]


class Contender(NamedTuple):
    model: Callable[..., Any]
    module: nn.Module  # holds the weights
    inputs: list[Tensor]


def contenders(plain: nn.Module, ours: nn.Module, inputs: list[Tensor], compiles: bool) -> dict[str, Contender]:
    """Ours, and each way to run a copy of `plain`."""

    def peer(layout: torch.memory_format, mode: str | None = None) -> Contender:
        module = copy.deepcopy(plain).to(memory_format=layout)
        return Contender(
            torch.compile(module, mode=mode) if mode else module,
            module,
            [x.clone(memory_format=layout) for x in inputs],
        )

    are_images = all(x.dim() == 4 for x in inputs) and all(p.dim() != 5 for p in plain.parameters())
    best = torch.channels_last if are_images else torch.preserve_format
    found = {
        OURS: Contender(ours, ours, [x.clone(memory_format=best) for x in inputs]),
        "eager": peer(torch.preserve_format),
    }
    if are_images:
        found["channels-last"] = peer(best)
    modes = ("default", "reduce-overhead", "max-autotune") if inputs[0].is_cuda else ("default",)
    for mode in modes if compiles else ():
        found["torch.compile" + f" {mode}" * (mode != "default")] = peer(best, mode)
    return found


def training_step(contender: Contender, precision: str, captures: bool = False) -> Work:
    """Forward, backward and a fused optimiser. The rate is tiny, so that no contender's weights blow up."""
    model, module, inputs = contender
    optimizer = torch.optim.SGD(module.parameters(), 1e-5, momentum=0.9, nesterov=True, weight_decay=1e-4, fused=True)

    def step(*inputs: Tensor) -> None:
        with autocast(inputs[0].device, precision):
            y = joined(model(*inputs))
        (y.float() - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    module.train()
    run = Captured(step, len(inputs[0])) if captures else step
    return lambda: run(*inputs)


def inference_step(contender: Contender, precision: str, captures: bool = False) -> Work:
    model, module, inputs = contender

    @torch.no_grad()
    def step(*inputs: Tensor) -> None:
        with autocast(inputs[0].device, precision):
            model(*inputs)

    module.eval()
    run = Captured(step, len(inputs[0])) if captures else step
    return lambda: run(*inputs)


def race(works: Mapping[str, Work], device: torch.device) -> dict[str, float]:
    """The median seconds of each. They take turns, so that the machine's moods fall on all alike."""
    repeats = {}
    for name, work in works.items():
        warm_ups = EAGER_STEPS + 2 if device.type == "cuda" else 2
        repeats[name] = 1 + int(TURN_SECONDS / [tuning.seconds(work, device) for _ in range(warm_ups)][-1])
    times: dict[str, list[float]] = {name: [] for name in works}
    start = time.perf_counter()
    while len(times[name]) < LEAST_ROUNDS or time.perf_counter() - start < LEAST_SECONDS:
        for name, work in works.items():
            times[name].append(tuning.seconds(lambda: [work() for _ in range(repeats[name])], device) / repeats[name])  # noqa: B023
    return {name: statistics.median(own) for name, own in times.items()}


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most memory that `work` holds at once, beyond what was there before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    release_scratch()  # so that it is counted
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports its own start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), initial=0))


def measure(found: Mapping[str, Contender], mode: str, precision: str) -> dict[str, dict[str, float]]:
    """Each contender's figures for "training" or "inference"."""
    step, x = training_step if mode == "training" else inference_step, found[OURS].inputs[0]
    works = {name: step(contender, precision, name == OURS and x.is_cuda) for name, contender in found.items()}
    seconds = race(works, x.device)
    if path := fast_path_of(found[OURS].module):  # a recording is made again, so that its buffers are counted
        path.recordings = dict.fromkeys(path.recordings)
    if x.is_cuda:  # a replayed graph allocates nothing, so look at the step that it holds
        works[OURS] = step(found[OURS], precision)
        works[OURS]()
    return {
        name: {
            "seconds": seconds[name],
            "images_per_second": len(x) / seconds[name],
            "peak_bytes": peak_bytes(work, x.device),
        }
        for name, work in works.items()
    }


def speedup(figures: Mapping[str, Mapping[str, float]]) -> float:
    return min(own["seconds"] for name, own in figures.items() if name != OURS) / figures[OURS]["seconds"]


@tuned_process()
def benchmark(network: Network, batch: int, precision: str, device_name: str | None, compiles: bool) -> dict[str, Any]:
    precision, device = precision_named(precision), choose_device(device_name)
    if precision not in ("float32", "bf16"):
        raise error("precision", f"bench compares like with like, in float32 or bf16, and not {precision}")
    with advising_on_memory(batch):
        plain = build(network).to(device)
        ours = optimized(copy.deepcopy(plain), network, replayed=device.type == "cuda")
        inputs = [torch.randn(batch, *network.shapes[tensor].dims, device=device) for tensor in network.inputs.values()]
        try:
            problem, trains = disagreement(ours, *inputs), bool(list(plain.parameters()))
        except ValueError:  # a batch norm can't train on one value a channel
            problem, trains = disagreement(ours.eval(), *inputs), False
        if problem:
            raise error("fast-path", f"the fast path disagrees with the plain module: {problem}")
        found = contenders(plain, ours, inputs, compiles)
        modes = {mode: measure(found, mode, precision) for mode in ["training"] * trains + ["inference"]}
    path = fast_path_of(ours)
    return {
        "network": network.name,
        "batch": batch,
        "precision": precision,
        "hardware": tuning.hardware(device),
        "threads": torch.get_num_threads(),
        "training": {},
        **modes,
        "speedup": {mode: speedup(figures) for mode, figures in modes.items()},
        "rewrites": dict(path.rewrites) if path else {},
    }
