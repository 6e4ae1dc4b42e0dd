"""Timing the fast path beside plain PyTorch. docs/performance.md has the method."""

import copy
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..comparing import lasting_difference, outputs_of, results_of
from ..diagnostics import error
from ..fastpath import disagreement, fast_path_of, optimized, tuning
from ..fastpath.any_module import CapturedCall
from ..fastpath.cuda_graph import EAGER_STEPS, Captured
from ..fastpath.explanation import latest_plans
from ..fastpath.snapshot import Snapshot
from ..fastpath.verify import TOLERANCE
from ..ir import Network
from ..kernels.cpu import memory
from ..training.hardware import advising_on_memory, autocast, precision_named, seeded, tuned_process
from ..training.placement import place
from .engines import engines

OURS, LIVE = "archdsl", "archdsl, live"
LEAST_ROUNDS, LEAST_SECONDS = 5, 4.0
# Each turn is this long at least, so that a quick step is timed with its own weights in the cache.
TURN_SECONDS = 0.05
# An engine's threads spin for a while after their work, and would slow down the next contender.
REST_SECONDS = 0.05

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
        found["torch.compile" if mode == "default" else f"torch.compile {mode}"] = peer(best, mode)
    return found


def training_step(contender: Contender, precision: str, captures: bool = False) -> Work:
    """Forward, backward and a fused optimiser. The rate is tiny, so that no contender's weights blow up."""
    model, module, inputs = contender
    optimizer = torch.optim.SGD(module.parameters(), 1e-5, momentum=0.9, nesterov=True, weight_decay=1e-4, fused=True)

    def step(*inputs: Tensor) -> None:
        with autocast(inputs[0].device, precision):
            outputs = outputs_of(model(*inputs)).values()
        torch.stack(
            [(y.float() - 1).square().mean() for y in outputs if y is not None and y.requires_grad]
        ).sum().backward()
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


def race(works: Mapping[str, Work], device: torch.device, rests: bool = False) -> dict[str, float]:
    """The median seconds of each. They take turns, so that the machine's moods fall on all alike."""
    repeats = {}
    for name, work in works.items():
        warm_ups = EAGER_STEPS + 2 if device.type == "cuda" else 2
        repeats[name] = 1 + int(TURN_SECONDS / [tuning.seconds(work, device) for _ in range(warm_ups)][-1])
    times: dict[str, list[float]] = {name: [] for name in works}
    start = time.perf_counter()
    while len(times[name]) < LEAST_ROUNDS or time.perf_counter() - start < LEAST_SECONDS:
        for name, work in works.items():
            if rests:
                time.sleep(REST_SECONDS)
                if repeats[name] > 1:
                    work()  # wakes its threads
            times[name].append(tuning.seconds(lambda: [work() for _ in range(repeats[name])], device) / repeats[name])  # noqa: B023
    return {name: statistics.median(own) for name, own in times.items()}


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most memory that `work` holds at once, beyond what was there before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    memory.release()  # so that it is counted
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports its own start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
        memory.release()  # the profiler would remember their addresses, and take later tensors there for them
    assert profile.kineto_results
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), initial=0))


Figures = dict[str, dict[str, Any]]


def _figures(seconds: Mapping[str, float], works: Mapping[str, Work], x: Tensor) -> Figures:
    """Memory is known only for `works`: an engine has an allocator of its own."""
    peaks = {name: peak_bytes(work, x.device) for name, work in works.items()}
    return {
        name: {"seconds": own, "images_per_second": len(x) / own, "peak_bytes": peaks.get(name)}
        for name, own in seconds.items()
    }


def measure_training(found: Mapping[str, Contender], precision: str) -> Figures:
    x = found[OURS].inputs[0]
    works = {name: training_step(contender, precision, name == OURS and x.is_cuda) for name, contender in found.items()}
    seconds = race(works, x.device)
    if x.is_cuda:  # a replayed graph allocates nothing, so look at the step that it holds
        works[OURS] = training_step(found[OURS], precision)
        works[OURS]()
    return _figures(seconds, works, x)


def measure_inference(found: Mapping[str, Contender], precision: str, report: Callable[[str], object]) -> Figures:
    """On a CPU, ours is a snapshot, and the engines take part."""
    _, module, inputs = found[OURS]
    works = {name: inference_step(contender, precision) for name, contender in found.items()}
    if inputs[0].is_cuda:
        seconds = race({**works, OURS: inference_step(found[OURS], precision, captures=True)}, inputs[0].device)
        return _figures(seconds, works, inputs[0])
    plain = next(contender.module for name, contender in found.items() if name != OURS)
    live = works.pop(OURS)
    inputs = [x.contiguous() for x in inputs]  # as the engines take them
    works = {OURS: partial(Snapshot(module, precision), *inputs), LIVE: live, **works}
    others, problems = engines(plain, inputs, precision)
    for problem in problems:
        report(problem)
    return _figures(race({**works, **others}, inputs[0].device, rests=bool(others)), works, inputs[0])


def speedup(figures: Figures) -> float:
    return min(own["seconds"] for name, own in figures.items() if name not in (OURS, LIVE)) / figures[OURS]["seconds"]


def optimized_copy(plain: nn.Module, network: Network | None, device: torch.device) -> nn.Module:
    """`network` is what `plain` was built from, if it is a spec's."""
    model = place(copy.deepcopy(plain), device, optimize=True)
    return optimized(model, network, replayed=device.type == "cuda") if network else CapturedCall(model).model


def difference(ours: nn.Module, plain: nn.Module, inputs: Sequence[Tensor]) -> str | None:
    def results(model: nn.Module, given: Sequence[Tensor]) -> Any:
        with seeded(0, given[0].device):
            return results_of(model, given)

    if fast_path_of(ours):
        return disagreement(ours, *inputs)
    return lasting_difference(partial(results, ours), partial(results, plain), inputs, TOLERANCE)


@tuned_process()
def benchmark(
    plain: nn.Module,
    network: Network | None,
    inputs: list[Tensor],
    precision: str,
    compiles: bool,
    report: Callable[[str], object] = print,
) -> dict[str, Any]:
    precision, device, batch = precision_named(precision), inputs[0].device, len(inputs[0])
    if precision not in ("float32", "bf16"):
        raise error("precision", f"bench compares like with like, in float32 or bf16, and not {precision}")
    with advising_on_memory(batch):
        plain = plain.to(device).train()
        ours = optimized_copy(plain, network, device)
        try:
            problem, trains = (
                difference(ours, plain, inputs),
                any(weight.requires_grad for weight in plain.parameters()),
            )
        except ValueError:  # a batch norm can't train on one value a channel
            problem, trains = difference(ours.eval(), plain.eval(), inputs), False
        if problem:
            raise error("fast-path", f"the fast path disagrees with the plain module: {problem}")
        found = contenders(plain, ours, inputs, compiles)
        modes = {"training": measure_training(found, precision)} if trains else {}
        modes["inference"] = measure_inference(found, precision, report)
    fused = (plan.fused for plan in latest_plans(ours) if plan)
    return {
        "network": network.name if network else type(plain).__name__,
        "batch": batch,
        "precision": precision,
        "hardware": tuning.hardware(device),
        "threads": torch.get_num_threads(),
        "training": {},
        **modes,
        "speedup": {mode: speedup(figures) for mode, figures in modes.items()},
        "rewrites": dict(max(fused, key=Counter.total, default={})),
    }
