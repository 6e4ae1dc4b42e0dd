"""The training loop: its epochs and checkpoints."""

import hashlib
import json
import signal
import time
from functools import partial
from math import isfinite
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.augment import Pipeline
from ..data.samples import TRAIN, VALIDATION
from ..data.store import Store
from ..diagnostics import error
from ..fastpath import tuning
from ..ir import Network
from ..runs.folder import BEST, CHECKPOINT, WEIGHTS
from ..support.extras import require
from .averaging import Average
from .distributed import Distributed
from .evaluation import Scorer
from .ladder import Ladder
from .optimizer import Optimizer, enter_training, rate_factor
from .progress import Display
from .run import Run, load_tensors, save_tensors
from .step import Step
from .stopping import Signals, Stopped

SAVE_SECONDS = 600  # inside a long epoch
# Saving waits until training has run this many times as long as the last save took, which matters for short epochs.
SAVE_RATIO = 20
# A GPU runs ahead of Python, and looking at the loss makes Python wait for it.
GPU_STEPS_BETWEEN_CHECKS = 50


def batch_sizes(samples: int, batch: int, least: int) -> list[int]:
    """A last batch too small for a batch norm in every process joins the one before it."""
    sizes = [batch] * (samples // batch) + [samples % batch] * bool(samples % batch)
    return [*sizes[:-2], sum(sizes[-2:])] if sizes[-1] < min(least, batch) else sizes


class Trainer:
    """A step's randomness depends only on the seed and its number, so the weights and that number are all the state."""

    def __init__(
        self,
        run: Run,
        network: Network,
        model: nn.Module,
        stores: dict[str, Store],
        distributed: Distributed,
        display: Display,
    ) -> None:
        self.run, self.model, self.stores, self.distributed, self.display = run, model, stores, distributed, display
        self.record, self.recipe = record, recipe = run.record, run.record.recipe
        self.optimizer = Optimizer(model, recipe, fused=record.optimize)
        self.pipeline = Pipeline(record.preprocessing, distributed.device, recipe.augment)
        self.average = Average(model, recipe.average) if recipe.average else None
        self.result = self.average.model if self.average else model
        plain = Pipeline(record.preprocessing, distributed.device)
        self.scorer = Scorer(
            self.result, plain, recipe.images_at_once(distributed.size), recipe.test_flip, record.precision
        )
        side_weights = {side.key: side.weight for side in network.side_outputs if side.weight}
        self.work = Step(model, self.optimizer, self.pipeline, recipe, record.precision, distributed, side_weights)
        settings = f"{model} {record.preprocessing.input} {record.precision} {recipe.images_at_once()} {recipe.freeze}"
        self.identity = hashlib.sha256(settings.encode()).hexdigest()[:12]  # of what a step's speed depends on
        self.sizes = batch_sizes(len(stores[TRAIN]), recipe.batch, 2 * distributed.size)
        self.steps = recipe.epochs * len(self.sizes)
        self.step, self.seconds = 0, 0.0  # the seconds are those of this epoch
        self.history: list[dict[str, float]] = []
        self.signals = Signals()
        self.saved_at, self.save_seconds = time.perf_counter(), 0.0

    def train(self) -> None:
        models = [self.model, self.result]
        self.ladder = Ladder(self.work, models, self.distributed, self.record.optimize, self.display.say)
        with self.signals.put_off(self.distributed.size == 1), self.display.bar, self.ladder:
            while self.step < self.steps:
                self._epoch()

    def _epoch(self) -> None:
        epoch, done = divmod(self.step, len(self.sizes))
        title, store, distributed = f"{epoch + 1}/{self.recipe.epochs}", self.stores[TRAIN], self.distributed
        random = np.random.default_rng([self.record.seed, epoch])
        order, draws = torch.from_numpy(random.permutation(len(store))), self.pipeline.draw(len(store), random)
        own_order, own_draws = (
            [batch[distributed.rank :: distributed.size] for batch in whole.split(self.sizes)[done:]]
            for whole in (order, draws.to(distributed.device))
        )
        enter_training(self.model, self.recipe.freeze)
        started = time.perf_counter() - self.seconds
        for (images, labels), own, size in zip(store.batches(own_order), own_draws, self.sizes[done:], strict=True):
            factor = rate_factor(self.recipe.schedule, self.step, len(self.sizes), self.steps)
            self.optimizer.set_rate(factor)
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
        loss, right = self._totals()[:2]
        seconds = time.perf_counter() - started
        metrics = {"epoch": epoch + 1, "step": self.step, "lr": self.recipe.optimizer.lr * factor}
        metrics |= {"train_loss": loss / len(store), "train_accuracy": right / len(store)}
        self._finish_epoch({**metrics, "seconds": seconds, "images_per_second": len(store) / seconds}, title)

    def _seed_dropout(self) -> None:
        seed = int(np.random.SeedSequence([self.record.seed, self.step, self.distributed.rank, 1]).generate_state(1)[0])
        # torch.manual_seed would record a stack trace at each call for every kind of device that isn't in use.
        device = self.distributed.device
        (torch.default_generator if device.type == "cpu" else torch.get_device_module(device)).manual_seed(seed)

    def _totals(self, due: bool = False) -> list[float]:
        """The epoch's loss and right answers so far, whether a save is due, and any signal: over all processes."""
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
                # Young running statistics can overflow a network that trains well, and JSON has no infinity.
                metrics |= {
                    f"{split}_loss": scores.loss if isfinite(scores.loss) else None,
                    f"{split}_accuracy": scores.accuracy,
                }
        key = f"{VALIDATION}_accuracy"
        is_best = key in metrics and all(metrics[key] > earlier.get(key, -1) for earlier in self.history)
        self.history.append(metrics)
        self.work.totals.zero_()
        self.seconds = 0.0
        self.display.epoch(title, metrics)
        if self.distributed.leads:
            self._report(is_best)
        self._save_if(self.step == self.steps or time.perf_counter() - self.saved_at > SAVE_RATIO * self.save_seconds)

    def _report(self, is_best: bool) -> None:
        from ..plots.curves import draw_curves

        if is_best:
            save_tensors(self.run.folder / BEST, self.result.state_dict())
        self.run.write_metrics(self.history)
        draw_curves({self.record.network: [(self.record.seed, self.history)]}, self.run.folder / "curves.png")
        if self.record.tensorboard:
            board = require("torch.utils.tensorboard", "tensorboard", "TensorBoard")
            # purge_step hides what a run that was killed had logged after its checkpoint.
            with board.SummaryWriter(self.run.folder / "tensorboard", purge_step=len(self.history)) as writer:
                for name, value in self.history[-1].items():
                    writer.add_scalar(name, torch.nan if value is None else value, len(self.history))

    def _save_if(self, due: bool) -> None:
        loss, right, is_due, is_signalled = self._totals(due)
        if is_due or is_signalled:
            self.save((loss, right))
        if is_signalled and self.step < self.steps:
            raise Stopped(self.run, self.signals.number or signal.SIGTERM)

    def _parts(self) -> dict[str, dict[str, Tensor]]:
        average = self.average.model.state_dict() if self.average else {}
        return {"model": self.model.state_dict(), "average": average, "optimizer": self.optimizer.state()}

    def save(self, totals: tuple[float, float] = (0.0, 0.0)) -> None:
        start = time.perf_counter()
        self.distributed.share_buffers(self.model)
        self._require_finite_weights()
        if self.distributed.leads:
            state = {"step": self.step, "seconds": self.seconds, "totals": totals, "history": self.history}
            state |= {"scaler": self.work.scaler.state_dict(), "plans": tuning.snapshot(self.distributed.device)}
            tensors = {f"{part}/{key}": value for part, own in self._parts().items() for key, value in own.items()}
            # The checkpoint comes last, so that resuming writes again whatever a kill left out.
            save_tensors(self.run.folder / WEIGHTS, self.result.state_dict())
            save_tensors(self.run.folder / CHECKPOINT, tensors, {"state": json.dumps(state)})
        self.distributed.wait()
        self.saved_at = time.perf_counter()
        self.save_seconds = self.saved_at - start

    def restore(self) -> None:
        for leftover in (
            self.run.folder.glob(".*.tmp") if self.distributed.leads else ()
        ):  # from a write that was killed
            leftover.unlink()
        if not (self.run.folder / CHECKPOINT).exists():
            if not self.record.pretrained and len(self.run.metrics()) <= 1:
                return  # it stopped before its first save, and the seed gives the same first weights again
            hint = f"start a new run, with --pretrained {self.run.folder} to keep its weights"
            raise error("run", f"{self.run.folder} has no {CHECKPOINT} to resume from", hint=hint)
        tensors, metadata = load_tensors(self.run.folder / CHECKPOINT)
        state = json.loads(metadata["state"])

        def part(name: str) -> dict[str, Tensor]:
            return {key.removeprefix(f"{name}/"): value for key, value in tensors.items() if key.startswith(f"{name}/")}

        self.model.load_state_dict(part("model"))
        self.optimizer.restore(part("optimizer"))
        if self.average:
            self.average.model.load_state_dict(part("average"))
        if state["scaler"]:
            self.work.scaler.load_state_dict(state["scaler"])
        self.step, self.seconds, self.history = state["step"], state["seconds"], state["history"]
        self.work.totals += torch.tensor(state["totals"], device=self.distributed.device) * self.distributed.leads
        tuning.restore(state["plans"], self.distributed.device)
