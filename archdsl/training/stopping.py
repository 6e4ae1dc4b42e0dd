"""Stopping a run cleanly when a signal asks for it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .run import Run


class Stopped(KeyboardInterrupt):
    """A signal stopped the run, after it was saved."""

    def __init__(self, run: Run, number: int) -> None:
        super().__init__(f"stopped and saved; carry on with: archdsl train --resume {run.folder}")
        self.number = number


class Signals:
    """`number` is that of the last signal to arrive, or 0."""

    number = 0

    @contextmanager
    def put_off(self, is_alone: bool) -> Iterator[None]:
        """Let the step end first. A second Ctrl-C doesn't wait."""

        def note(number: int, frame: Any) -> None:
            # Under torchrun, one Ctrl-C arrives twice: from the terminal and from the launcher.
            if self.number == number == signal.SIGINT and is_alone:
                raise KeyboardInterrupt
            self.number = number

        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
