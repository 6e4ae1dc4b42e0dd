"""The ways to run a step, fastest first. One that fails is undone and taken again on a lower rung."""

import gc
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from ..diagnostics import ArchError
from ..fastpath import fast_path_of, tuning
from ..fastpath.cuda_graph import EAGER_STEPS, CudaGraph
from ..fastpath.module import FastPath
from .backup import Backup, State, difference
from .checking import difference_from_eager, to_check_on
from .distributed import Distributed
from .hardware import cause, is_out_of_memory
from .own_module import TrainerCall, trainer_call_of
from .placement import compiles_correctly

T = TypeVar("T")

OURS, TORCH, COMPILED = "archdsl's kernels", "PyTorch's kernels", "torch.compile"
# Compiling takes minutes and may gain nothing, so only a run this long tries it.
LONG_RUN_SECONDS = 20 * 60
# In a run of fewer steps, even timing a few to learn its length would show.
LONG_RUN_STEPS = 500
TIMED_STEPS = 3


class Work(Protocol):
    """All that the ladder knows of a step."""

    model: Callable[..., Any]  # what `backward` calls, which the ladder may replace by a compiled form

    def inputs(self, *batch: Any) -> tuple[Tensor, ...]:
        """What `model` gets of a batch."""

    def backward(self, *batch: Any) -> None:
        """Compute the gradients. It may change only the tensors of `statistics`."""

    def update(self) -> None:
        """Apply the gradients."""

    def reset(self) -> None:
        """Forget the gradients of a step that was left unfinished."""

    def statistics(self) -> State: ...

    def state(self) -> State:
        """Every tensor that a whole step changes."""


class Rung(NamedTuple):
    kernels: str
    captures: bool

    def __str__(self) -> str:
        return f"{self.kernels} in a CUDA graph" if self.captures else self.kernels


def _switch_of(model: nn.Module) -> FastPath | TrainerCall | None:
    return fast_path_of(model) or trainer_call_of(model)


class Ladder:
    """Runs `work`, which trains `models[0]`. The other models are copies of it that are only scored."""

    def __init__(
        self,
        work: Work,
        models: Sequence[nn.Module],
        distributed: Distributed,
        optimize: bool,
        say: Callable[[str], None],
    ) -> None:
        self.work, self.models, self.device, self.say = work, models, distributed.device, say
        self.uncompiled = work.model
        path, switch = fast_path_of(models[0]), _switch_of(models[0])
        kernels = [OURS, TORCH] if switch and switch.enabled else [TORCH]
        manners = [True, False] if optimize and distributed.can_capture else [False]
        self.rungs = [Rung(name, captures) for captures in manners for name in kernels]
        if distributed.size > 1:  # a process that took a step again would leave the others waiting
            del self.rungs[1:]
        self.may_compile = optimize and distributed.size == 1 and compiles_correctly(models[0], self.device)
        if path and path.is_nearly_whole():  # torch.compile has lost to every such plan that we have timed
            self.may_compile = False
        self.graph: CudaGraph | None = None

    def __enter__(self) -> "Ladder":
        return self

    def __exit__(self, *details: object) -> None:
        self.graph = None  # it refers to the ladder, so its memory would otherwise wait for the collector

    def step(self, *batch: Any, is_full: bool) -> None:
        """Only full batches, which are all of one shape, are captured or compiled."""
        was_replayed = self._descending(partial(self._attempt, batch, is_full))
        # The same on every rung, and it has the memory that the activations have just left.
        if not was_replayed:
            self.work.update()

    def beside(self, job: Callable[[], T]) -> T:
        """Run something that changes no state, such as scoring, but needs memory beside the graph's."""

        def attempt() -> T:
            self._use(self._uncompiled_kernels())
            return job()

        return self._descending(attempt)

    def consider_compiling(self, *batch: Any, steps: int, identity: str) -> None:
        """Once, on a full batch: put torch.compile on top if a run of `steps` repays it, and it is faster and right."""
        if not self.may_compile or steps < LONG_RUN_STEPS:
            return
        self.may_compile = False

        def winner() -> tuning.Trials:
            # One after the other, as two graphs may not fit together. tuning.choose then only remembers the answer.
            usual = self._descending(lambda: self._seconds(self.rungs[0], batch))
            if usual * steps >= LONG_RUN_SECONDS:
                self.say("timing torch.compile too, as this run is long; compiling may take some minutes")
                if self._seconds(Rung(COMPILED, self.rungs[0].captures), batch) * tuning.MARGIN < usual:
                    self._require_agreement(batch)
                    return {COMPILED: lambda: None}
            return {"uncompiled": lambda: None}

        try:
            choice = tuning.choose(f"{tuning.power_of_two(steps)} steps of {identity}", self.device, winner)
        except Exception as problem:
            self.say(f"warning: torch.compile is left out ({cause(problem)})")
            return
        if choice == COMPILED:
            self.rungs.insert(0, Rung(COMPILED, self.rungs[0].captures))
            self.say(f"using {self.rungs[0]}, which was timed fastest")

    def _require_agreement(self, batch: Sequence[Any]) -> None:
        """Inductor has had wrong gradients. In mixed precision rounding would hide them, so this compiles once more."""
        self.release()
        compiled = partial(torch.compile, dynamic=False, options={"fallback_random": True})
        if problem := difference_from_eager(self.models[0], compiled, to_check_on(self.work.inputs(*batch))):
            raise RuntimeError(f"it disagrees with the plain module: {problem}")

    def _descending(self, attempt: Callable[[], T]) -> T:
        """`attempt` on the highest rung where it works. A failure on them all is no rung's fault, and is raised."""
        warnings = []
        while True:
            try:
                result = attempt()
                break
            except Exception as problem:
                if len(self.rungs) == 1 or isinstance(problem, ArchError):
                    raise
                failed = self.rungs.pop(0)
                if is_out_of_memory(problem) and failed.kernels != COMPILED:  # the next graph would be no smaller
                    self.rungs = [rung for rung in self.rungs if not rung.captures]
                manner = " and no graph" if failed.captures and not self.rungs[0].captures else ""
                warnings.append(f"warning: {failed} failed ({cause(problem)}); going on with {self.rungs[0]}{manner}")
            self.release()  # here, where the traceback no longer holds the step's tensors
        for warning in warnings:
            self.say(warning)
        return result

    def release(self) -> None:
        """Drop the graph, so that the next step is captured anew."""
        self.graph = None
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return torch.compile(self.uncompiled, dynamic=False)

    def _uncompiled_kernels(self) -> str:
        return next(rung.kernels for rung in self.rungs if rung.kernels != COMPILED)

    def _use(self, kernels: str) -> None:
        self.work.model = self._compiled if kernels == COMPILED else self.uncompiled
        for model in self.models:
            if switch := _switch_of(model):
                switch.enabled = kernels == OURS

    def _attempt(self, batch: Sequence[Any], is_full: bool) -> bool:
        """Replay the whole step, or else compute its gradients, and say which. A failure changes nothing."""
        rung = self.rungs[0]
        if rung.captures and is_full:
            self.graph = self.graph or self._checked_graph(rung.kernels, batch)
            if self.graph.fits(*batch):
                self.graph.replay(*batch)
                return True
        self._use(rung.kernels if is_full else self._uncompiled_kernels())
        before = Backup(self.work.statistics, self.device) if len(self.rungs) > 1 else None
        try:
            self.work.backward(*batch)
        except Exception:
            if before:
                self._undo(before)
            raise
        return False

    def _undo(self, backup: Backup) -> None:
        self.work.reset()
        backup.restore()

    def _whole_step(self, *batch: Any) -> None:
        self.work.backward(*batch)
        self.work.update()

    def _checked_graph(self, kernels: str, batch: Sequence[Any]) -> CudaGraph:
        """A graph whose replay did what an eager step does. All the steps that show this are undone."""
        self._use(kernels)
        graph, start = CudaGraph(self._whole_step), Backup(self.work.state, self.device, to_host=True)
        try:
            for _ in range(EAGER_STEPS):
                start.restore()
                graph.run_eagerly(*batch)
            expected = Backup(self.work.state, self.device, to_host=True)
            graph.capture(*batch)
            start.restore()
            graph.replay(*batch)
            if found := difference(start, expected):
                raise RuntimeError(found)
        finally:
            self._undo(start)
        return graph

    def _seconds(self, rung: Rung, batch: Sequence[Any]) -> float:
        """The time of a step on `rung`, run as training would run it, and undone."""
        self.release()
        self._use(rung.kernels)
        step = self._checked_graph(rung.kernels, batch).replay if rung.captures else self._whole_step
        start = Backup(self.work.state, self.device, to_host=True)
        try:
            step(*batch)  # it may compile
            return min(tuning.seconds(partial(step, *batch), self.device) for _ in range(TIMED_STEPS))
        finally:
            self._undo(start)
