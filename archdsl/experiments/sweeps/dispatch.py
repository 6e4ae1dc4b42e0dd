"""Hands a sweep's jobs to a worker process on each device. A crash or a lost GPU context then costs only one run."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

import torch

from ...diagnostics import Diagnostic
from ...training.progress import Display
from ...training.run import locked
from .plan import Job, Sweep
from .worker import RESULT


class Worker:
    """What it prints goes to `events` line by line, and then None."""

    def __init__(self, device: str, threads: int, events: "SimpleQueue[tuple[Worker, str | None]]") -> None:
        self.device = device
        self.job: Job | None = None
        # With -P and our own path, it imports what we did, and not a file that lies in the working directory.
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "utf-8:backslashreplace"}
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | environment | {"OMP_NUM_THREADS": str(threads), "TTY_COMPATIBLE": "0"},
        )

        def listen() -> None:
            with self.process.stdout as lines:
                for line in lines:
                    events.put((self, line.decode(errors="replace").rstrip()))
            events.put((self, None))

        threading.Thread(target=listen, daemon=True).start()

    def give(self, job: Job) -> None:
        self.job = job
        with suppress(BrokenPipeError):  # it has died, which its last event will tell
            pickle.dump((replace(job.request, device=self.device), job.exists), self.process.stdin)
            self.process.stdin.flush()

    def dismiss(self) -> None:
        """It saves any run that it is training, and exits."""
        with suppress(BrokenPipeError):
            self.process.stdin.close()

    def cause_of_death(self) -> str:
        code = self.process.wait()
        if code >= 0:
            return f"its process exited with code {code}"
        killed = f"its process was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"{killed}; memory may have run out" if -code == signal.SIGKILL else killed


def train_all(sweep: Sweep, devices: Sequence[str], display: Display) -> None:
    display.say(f"{sweep}\n")
    if jobs := sweep.waiting():
        sweep.folder.mkdir(parents=True, exist_ok=True)
        with locked(sweep.folder):
            sweep.failures = _dispatch(jobs, devices[: len(jobs)], display)


def _dispatch(jobs: Sequence[Job], devices: Sequence[str], display: Display) -> list[Diagnostic]:
    """Train every job, and return what went wrong."""
    waiting, failures = deque(jobs), list[Diagnostic]()
    events: SimpleQueue[tuple[Worker, str | None]] = SimpleQueue()
    workers: list[Worker] = []

    def hire(device: str) -> Worker:
        workers.append(Worker(device, max(1, torch.get_num_threads() // len(devices)), events))
        return workers[-1]

    def employ(worker: Worker) -> None:
        worker.give(job := waiting.popleft())
        display.say(f"run {len(jobs) - len(waiting)} of {len(jobs)}, on {worker.device}: {job.title}")

    try:
        for device in devices:
            employ(hire(device))
        while any(worker.job for worker in workers):
            worker, line = events.get()
            if not (job := worker.job):
                continue
            if line is not None and RESULT not in line:
                display.say(f"  [{job.title}] {line}" if len(devices) > 1 else f"  {line}")
                continue
            worker.job = None
            problem = worker.cause_of_death() if line is None else json.loads(line.partition(RESULT)[2])
            if problem:
                failures.append(Diagnostic("sweep", f"{job.title} failed", notes=tuple(problem.splitlines())))
                display.say(str(failures[-1]))
            if problem or not waiting:
                worker.dismiss()
                worker.process.wait()  # so that its memory is free for the next
            if waiting:
                employ(hire(worker.device) if problem else worker)
    finally:
        for worker in workers:
            worker.dismiss()
        for worker in workers:
            worker.process.wait()
    return failures
