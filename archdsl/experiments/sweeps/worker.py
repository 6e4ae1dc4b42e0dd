"""Trains the jobs that arrive on standard input. When that closes, as it does if the sweep dies, it saves and exits."""

import json
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue

from ...diagnostics import ArchError
from ...training import launch
from ...training.fitting import look_at
from ...training.request import Request
from ...training.run import locked

RESULT = "\0"  # in the output, it stands before a job's error message or null


def main() -> None:
    jobs: SimpleQueue[tuple[Request, bool]] = SimpleQueue()

    def listen() -> None:
        # Not sys.stdin, whose lock this thread would still hold when Python exits.
        with open(os.dup(sys.stdin.fileno()), "rb") as messages, suppress(EOFError, pickle.UnpicklingError):
            while True:
                jobs.put(pickle.load(messages))
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a broken pipe must not come before the save
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()
    look = cache(look_at)
    while True:
        request, exists = jobs.get()
        problem = None
        try:
            if exists:
                with locked(Path(str(request.out)), waits=True):
                    pass  # the worker of a sweep that was killed may still be saving
                launch.resume(str(request.out), request.data, request.data_dir, request.device)
            else:
                launch.start(request, look)
        except (ArchError, OSError) as failure:
            problem = str(failure)
        print(RESULT + json.dumps(problem), flush=True)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
