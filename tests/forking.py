"""Runs Python in a process of its own that starts with PyTorch loaded, which saves seconds for each."""

import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from collections import namedtuple
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "torchvision"])
Printed = namedtuple("Printed", ["stdout", "stderr"])


def _run(script, arguments, environment, stdout, stderr):
    with open(stdout, "a") as out, open(stderr, "a") as errors:
        os.dup2(out.fileno(), 1)
        os.dup2(errors.fileno(), 2)
    os.environ.update(environment)
    sys.argv[1:] = arguments
    sys.path.insert(0, str(script.parent))
    runpy.run_path(str(script), run_name="__main__")


class Python:
    """`python SCRIPT ARGUMENTS`, under way."""

    def __init__(self, script, *arguments):
        folder = Path(tempfile.mkdtemp(dir=Path.cwd().parent))
        self.stdout, self.stderr = folder / "stdout", folder / "stderr"
        self.stdout.touch()
        self.stderr.touch()
        given = Path(script).resolve(), list(map(str, arguments)), dict(os.environ), self.stdout, self.stderr
        self.process = CONTEXT.Process(target=_run, args=given)
        self.process.start()

    def wait_for(self, *words):
        """Until it has printed any of these to stderr."""
        while True:
            is_alive, printed = self.process.is_alive(), self.stderr.read_text()
            if any(word in printed for word in words):
                return
            assert is_alive, printed
            time.sleep(0.01)

    def finish(self, code=0):
        """With `code=None`, it may end in any way."""
        self.process.join()
        assert code in (None, self.process.exitcode), self.stderr.read_text()
        return Printed(self.stdout.read_text(), self.stderr.read_text())
