"""The training loop: its epochs and checkpoints."""

import hashlib
import json
import signal
import time
from collections.abc import Callable
from functools import partial
from math import isfinite
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.augment import Pipeline
from ..data.images import UnreadableError
from ..data.samples import TRAIN, VALIDATION
from ..data.store import Batches
from ..data.transforms import training_size
from ..data.visits import with_repeats
from ..diagnostics import error
from ..fastpath import tuning
from ..runs.folder import BEST, CHECKPOINT, STOPPED_EARLY, WEIGHTS
from ..support.extras import require
from ..tasks import Task
from .averaging import Average
from .distributed import Distributed
from .evaluation import Scorer
from .feeding import augmenting
from .ladder import Ladder
from .optimizer import Optimizer
from .parts import enter_training
from .progress import Display
from .run import Run, load_tensors, save_tensors
from .schedule import Timeline, rate_factor, size_at
from .step import Step
from .stopping import Signals, Stopped

SAVE_SECONDS = 600  # inside a long epoch
# Saving and drawing wait until training has run this many times as long as they last took, for short epochs' sake.
SAVE_RATIO = 20
# A GPU runs ahead of Python, and looking at the loss makes Python wait for it.
GPU_STEPS_BETWEEN_CHECKS = 50


def batch_sizes(samples: int, batch: int, least: int) -> list[int]:
    """A last batch too small for a batch norm in every process joins the one before it."""
    sizes = [min(batch, samples - start) for start in range(0, samples, batch)]
    return [*sizes[:-2], sum(sizes[-2:])] if sizes[-1] < min(least, batch) else sizes


class Trainer:
    """A step's randomness depends only on the seed and its number, so the weights and that number are all the state."""

    def __init__(
        self,
        run: Run,
        task: Task,
        model: nn.Module,
        stores: dict[str, Batches],
        distributed: Distributed,
        display: Display,
        on_epoch: Callable[[dict[str, float]], object] | None = None,
    ) -> None:
        self.run, self.model, self.stores, self.distributed, self.display = run, model, stores, distributed, display
        self.record, self.recipe = record, recipe = run.record, run.record.recipe
        self.task, self.on_epoch = task, on_epoch
        self.optimizer = Optimizer(model, recipe, fused=record.optimize)
        self.transform, self.pipeline = augmenting(recipe, stores[TRAIN], record.preprocessing, distributed.device)
        self.average = Average(model, recipe.average) if recipe.average else None
        self.result = self.average.model if self.average else model
        plain = Pipeline(record.preprocessing, distributed.device)
        self.scorer = Scorer(self.result, task, plain, recipe.images_at_once(distributed.size), record.precision)
        self.work = Step(model, self.optimizer, self.pipeline, task, record.precision, distributed)
        settings = f"{model} {record.input} {record.precision} {recipe.images_at_once()} {recipe.freeze}"
        self.identity = hashlib.sha256(settings.encode()).hexdigest()[:12]  # of what a step's speed depends on
        has_batch_norm = any(hasattr(module, "running_mean") for module in model.modules())
        least = 2 * distributed.size if has_batch_norm else max(2, distributed.size)
        self.sizes = batch_sizes(len(stores[TRAIN]), recipe.batch, least)
        self.steps = recipe.epochs * len(self.sizes)
        self.timeline = Timeline(len(self.sizes), self.steps)
        self.step, self.seconds = 0, 0.0  # the seconds are those of this epoch
        self.history: list[dict[str, float]] = []
        self.signals = Signals()
        self.saved_at, self.save_seconds = time.perf_counter(), 0.0
        self.next_drawing = 0.0

    def train(self) -> None:
        models = [self.model, self.result]
        # A graph would freeze whatever a user's own module or loss does in Python.
        rewrites = self.record.optimize and not self.task.runs_foreign_code
        self.ladder = Ladder(self.work, models, self.distributed, rewrites, self.display.say)
        with self.signals.put_off(self.distributed.size == 1), self.display.bar, self.ladder:
            try:
                while not self._is_over():
                    self._epoch()
            except UnreadableError:
                # Other processes would not join the save, and an epoch that is being scored can't be saved.
                if self.distributed.size == 1 and self.step % len(self.sizes):
                    self._save_if(True)
                raise

    def _is_over(self) -> bool:
        return self.step == self.steps or bool(self.history and self.history[-1].get(STOPPED_EARLY))

    def _epoch(self) -> None:
        epoch, done = divmod(self.step, len(self.sizes))
        title, store, distributed = f"{epoch + 1}/{self.recipe.epochs}", self.stores[TRAIN], self.distributed
        random = np.random.default_rng([self.record.seed, epoch])
        visits = with_repeats(self.task.order(store, random), self.recipe, random)
        order, draws = torch.from_numpy(visits), self.pipeline.draw(visits, random, self.record.seed, epoch)
        seeds = torch.from_numpy(random.integers(2**63, size=len(store)))
        own_order, own_seeds, own_draws = (
            [batch[distributed.rank :: distributed.size] for batch in whole.split(self.sizes)[done:]]
            for whole in (order, seeds, draws.to(distributed.device))
        )
        enter_training(self.model, self.recipe.freeze)
        started = time.perf_counter() - self.seconds
        batches = store.batches(own_order, own_seeds, self.transform)
        for (images, labels), own, size in zip(batches, own_draws, self.sizes[done:], strict=True):
            factor = rate_factor(self.recipe.schedule, self.step, self.timeline)
            self.optimizer.set_rate(factor)
            self._set_size()
            self._seed_dropout()
            batch, is_full = (images, labels, own, size), size == self.sizes[0]
            if is_full:
                self.ladder.consider_compiling(*batch, steps=self.steps, identity=self.identity)
            self.ladder.step(*batch, is_full=is_full)
            self.step += 1
            if self.average:
                self.average.update(self.step)
            self.display.step(title, self.step, self.steps)
            if self.step % len(self.sizes) and (
                distributed.device.type == "cpu" or self.step % GPU_STEPS_BETWEEN_CHECKS == 0
            ):
                self.seconds = time.perf_counter() - started
                self._save_if(time.perf_counter() - self.saved_at > SAVE_SECONDS)
        loss, tally = self._totals()[:2]
        seconds = time.perf_counter() - started
        metrics = {"epoch": epoch + 1, "step": self._steps_taken(), "lr": self.recipe.optimizer.lr * factor}
        metrics["train_loss"] = loss / len(store)
        if self.task.tallied:
            metrics[f"train_{self.task.tallied}"] = tally / len(store)
        self._finish_epoch({**metrics, "seconds": seconds, "images_per_second": len(store) / seconds}, title)

    def _set_size(self) -> None:
        if self.recipe.resolution and (how := self.record.preprocessing):
            size = size_at(self.recipe.resolution, training_size(self.recipe.augment, how), self.step, self.timeline)
            if size != self.work.size:
                self.work.size = size
                self.ladder.release()

    def _steps_taken(self) -> int:
        """The same as `step`, unless earlier epochs had more steps than they now would."""
        return self.step - len(self.history) * len(self.sizes) + int(self.history[-1]["step"] if self.history else 0)

    def _seed_dropout(self) -> None:
        seed = int(np.random.SeedSequence([self.record.seed, self.step, self.distributed.rank, 1]).generate_state(1)[0])
        # torch.manual_seed would record a stack trace at each call for every kind of device that isn't in use.
        device = self.distributed.device
        (torch.default_generator if device.type == "cpu" else torch.get_device_module(device)).manual_seed(seed)

    def _totals(self, due: bool = False) -> list[float]:
        """The epoch's loss and tally so far, whether a save is due, and any signal: over all processes."""
        flags = torch.tensor(
            [due and self.distributed.leads, bool(self.signals.number)], device=self.distributed.device
        )
        totals = self.distributed.total(torch.cat([self.work.totals, flags])).tolist()
        if not isfinite(totals[0]):
            raise self._diverged()
        return totals

    def _require_finite_weights(self) -> None:
        if not torch.stack([tensor.float().sum() for tensor in self.model.state_dict().values()]).isfinite().all():
            raise self._diverged()

    def _diverged(self) -> Exception:
        kept = "the last good checkpoint is kept" if (self.run.folder / CHECKPOINT).exists() else "nothing was saved"
        hint = f"start again with --lr {self.recipe.optimizer.lr / 10:g}, a warm-up, or --set train.clip=1"
        return error(
            "diverged", f"the loss or the weights are no longer finite at step {self.step:,}; {kept}", hint=hint
        )

    def _finish_epoch(self, metrics: dict[str, Any], title: str) -> None:
        self._require_finite_weights()
        self.distributed.share_buffers(self.result)
        is_scored = metrics["epoch"] % self.recipe.score_every == 0 or self.step == self.steps
        for split, store in self.stores.items():
            if split != TRAIN and is_scored:
                scores = self.ladder.beside(partial(self.scorer.score, store, self.distributed))
                metrics |= {f"{split}_{name}": value for name, value in scores.metrics.items()}
        since_best = self._scorings_since_best([*self.history, metrics])
        is_best = since_best == 0 and is_scored
        if self.recipe.patience and (since_best or 0) >= self.recipe.patience and self.step < self.steps:
            metrics[STOPPED_EARLY] = True
        self.history.append(metrics)
        self.work.totals.zero_()
        self.seconds = 0.0
        self.display.epoch(title, metrics)
        if self.distributed.leads:
            self._report(is_best)
        self._save_if(self._is_over() or time.perf_counter() - self.saved_at > SAVE_RATIO * self.save_seconds)
        if STOPPED_EARLY in metrics:
            self.display.say(
                f"stopped early, with no gain on validation in {since_best} scorings; --best uses the best"
            )
        if self.on_epoch and self.distributed.leads:
            self.on_epoch(dict(metrics))

    def _scorings_since_best(self, history: list[dict[str, float]]) -> int | None:
        key = f"{VALIDATION}_{self.task.chosen_by}"
        sign = -1 if self.task.chosen_by == "loss" else 1
        merits = [-torch.inf if epoch[key] is None else sign * epoch[key] for epoch in history if key in epoch]
        return len(merits) - 1 - merits.index(max(merits)) if merits else None

    def _draw(self) -> None:
        from ..plots.curves import draw_curves

        draw_curves({self.record.network: [(self.record.seed, self.history)]}, self.run.folder / "curves.png")

    def _report(self, is_best: bool) -> None:
        if is_best:
            save_tensors(self.run.folder / BEST, self.result.state_dict())
        self.run.write_metrics(self.history)
        if (start := time.perf_counter()) > self.next_drawing or self._is_over():
            self._draw()
            self.next_drawing = start + SAVE_RATIO * (time.perf_counter() - start)
        if self.record.tensorboard:
            board = require("torch.utils.tensorboard", "tensorboard", "TensorBoard")
            # purge_step hides what a run that was killed had logged after its checkpoint.
            with board.SummaryWriter(self.run.folder / "tensorboard", purge_step=len(self.history)) as writer:
                for name, value in self.history[-1].items():
                    writer.add_scalar(name, torch.nan if value is None else value, len(self.history))

    def _save_if(self, due: bool) -> None:
        loss, tally, is_due, is_signalled = self._totals(due)
        if is_due or is_signalled:
            self.save((loss, tally))
        if is_signalled and not self._is_over():
            raise Stopped(self.run, self.signals.number or signal.SIGTERM)

    def _parts(self) -> dict[str, dict[str, Tensor]]:
        average = self.average.model.state_dict() if self.average else {}
        return {"model": self.model.state_dict(), "average": average, "optimizer": self.optimizer.state()}

    def save(self, totals: tuple[float, float] = (0.0, 0.0)) -> None:
        start = time.perf_counter()
        self.distributed.share_buffers(self.model)
        self._require_finite_weights()
        if self.distributed.leads:
            state = {"step": self._steps_taken(), "seconds": self.seconds, "totals": totals, "history": self.history}
            state |= {"scaler": self.work.scaler.state_dict(), "plans": tuning.snapshot(self.distributed.device)}
            tensors = {f"{part}/{key}": value for part, own in self._parts().items() for key, value in own.items()}
            # The checkpoint comes last, so that resuming writes again whatever a kill left out.
            save_tensors(self.run.folder / WEIGHTS, self.result.state_dict())
            save_tensors(self.run.folder / CHECKPOINT, tensors, {"state": json.dumps(state)})
        self.distributed.wait()
        self.saved_at = time.perf_counter()
        self.save_seconds = self.saved_at - start

    def restore(self) -> None:
        if not (self.run.folder / CHECKPOINT).exists():
            if (
                not (self.record.pretrained or self.record.module or self.recipe.whiten)
                and len(self.run.metrics()) <= 1
            ):
                return  # it stopped before its first save, and the seed gives the same first weights again
            hint = f"start a new run, with --pretrained {self.run.folder} to keep its weights"
            raise error("run", f"{self.run.folder} has no {CHECKPOINT} to resume from", hint=hint)
        tensors, metadata = load_tensors(self.run.folder / CHECKPOINT)
        state = json.loads(metadata["state"])

        def part(name: str) -> dict[str, Tensor]:
            return {key.removeprefix(f"{name}/"): value for key, value in tensors.items() if key.startswith(f"{name}/")}

        self.run.load_into(self.model, part("model"))
        self.optimizer.restore(part("optimizer"))
        if self.average:
            self.average.model.load_state_dict(part("average"))
        if state["scaler"]:
            self.work.scaler.load_state_dict(state["scaler"])
        self.seconds, self.history = state["seconds"], state["history"]
        # An epoch may have lost a step, if an image that went bad has been removed.
        into_epoch = state["step"] - (self.history[-1]["step"] if self.history else 0)
        self.step = len(self.history) * len(self.sizes) + min(into_epoch, len(self.sizes) - 1)
        self.work.totals += torch.tensor(state["totals"], device=self.distributed.device) * self.distributed.leads
        tuning.restore(state["plans"], self.distributed.device)
