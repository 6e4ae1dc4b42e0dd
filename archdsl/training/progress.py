"""What the user sees while a network trains. All of it goes to standard error."""

import time
import warnings

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ..emit.table import duration
from ..runs.measures import MEASURES, headline
from .distributed import leads

# Without a terminal there is no bar, so a line stands in for it this often.
LINE_SECONDS = 60
STEPS_BEFORE_ESTIMATE = 8


class Display:
    def __init__(self, shown: bool = True) -> None:
        self.console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, soft_wrap=True, emoji=False)
        columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[status]}")
        self.bar = Progress(
            *columns, console=self.console, transient=True, refresh_per_second=2, disable=not self.console.is_terminal
        )
        self.task = self.bar.add_task("", status="")
        self.steps_seen = 0
        self.start = self.next_line = 0.0
        self.left = ""

    def say(self, text: str) -> None:
        self.console.print(text)

    def warn(self, text: str) -> None:
        """Even a quiet run gives these, as Python warnings."""
        if not self.console.quiet:
            self.say(f"warning: {text}")
        elif leads():
            warnings.warn(text, stacklevel=2)

    def step(self, epoch: str, done: int, total: int) -> None:
        now = time.perf_counter()
        if not self.steps_seen:  # the first step may compile, so the clock starts after it
            self.start = now
        else:
            self.left = f"about {duration((now - self.start) / self.steps_seen * (total - done))} left"
        self.steps_seen += 1
        self.bar.update(self.task, description=f"epoch {epoch}", completed=done, total=total, status=self.left)
        if not self.console.is_terminal and self.steps_seen > STEPS_BEFORE_ESTIMATE and now > self.next_line:
            self.say(f"epoch {epoch}, step {done:,} of {total:,}: {self.left}")
            self.next_line = now + LINE_SECONDS

    def epoch(self, epoch: str, metrics: dict[str, float]) -> None:
        parts = [f"epoch {epoch}", f"loss {metrics['train_loss']:.4f}"]
        for split in ("train", "val", "test"):
            if (name := headline(metrics, split)) and (split, name) != ("train", "loss"):
                title = "" if name == "accuracy" else f"{MEASURES[name].title} "
                parts.append(f"{split} {title}{MEASURES[name].text(metrics[f'{split}_{name}'])}")
        self.say("  ".join([*parts, f"{metrics['images_per_second']:,.0f} images/s"]))
