"""Runs Python in a process of its own that starts with PyTorch loaded, which saves seconds for each."""

import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "torchvision"])


def _run(script, arguments, environment, log):
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(environment)
    sys.argv[1:] = arguments
    sys.path.insert(0, str(script.parent))
    runpy.run_path(str(script), run_name="__main__")


class Python:
    """`python SCRIPT ARGUMENTS`, under way."""

    def __init__(self, script, *arguments):
        self.log = Path(tempfile.mkdtemp(dir=Path.cwd().parent), "log")
        self.log.touch()
        given = Path(script).resolve(), list(map(str, arguments)), dict(os.environ), self.log
        self.process = CONTEXT.Process(target=_run, args=given)
        self.process.start()

    def wait_for(self, *words):
        """Until it has printed any of these."""
        while True:
            is_alive, printed = self.process.is_alive(), self.log.read_text()
            if any(word in printed for word in words):
                return
            assert is_alive, printed
            time.sleep(0.01)

    def finish(self, code=0):
        """All that it printed. With `code=None`, it may end in any way."""
        self.process.join()
        assert code in (None, self.process.exitcode), self.log.read_text()
        return self.log.read_text()
