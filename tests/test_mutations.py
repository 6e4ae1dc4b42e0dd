"""Damaged specs never crash, and whatever still passes `check` runs. Run this file for a longer search:

python tests/test_mutations.py FIRST_SEED LAST_SEED
"""

import random
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch

from archdsl import ArchError
from archdsl.analysis import Report, advise
from archdsl.elaborate import Sources, bundled_specs, elaborate
from archdsl.ops import OPS
from archdsl.runtime import build, main_output
from archdsl.syntax import KEYWORDS
from archdsl.syntax.formatter import formatted

TOKEN = re.compile(r"#.*|'[^'\n]*'|\"[^\"\n]*\"|->|\*\*|[\w.]+|\S|\n")
TEXTS = [path.read_text() for path in bundled_specs().values()]
VALUES = [
    "0",
    "1",
    "2",
    "3",
    "7",
    "-1",
    "0.5",
    "1e9",
    "999999",
    "50%",
    "1x1",
    "[]",
    "[1, 2]",
    "{}",
    "none",
    "true",
    "''",
    "'same'",
    "channels",
    "shape",
]
SIGNS = [*"()[]{},:=|@.+-*/%<\n", "->", "**", "//", "=="]


def mutated(seed):
    choose = random.Random(seed)
    text = choose.choice(TEXTS)
    for _ in range(choose.choice([1, 1, 1, 2, 3])):
        tokens = [token for token in TOKEN.finditer(text) if token[0][0] != "#"]
        # Numbers and ops get half the changes, since those tend to leave a spec that parses.
        telling = [token for token in tokens if token[0][0].isdigit() or token[0] in OPS]
        token, other = choose.choice(choose.choice([tokens, telling or tokens])), choose.choice(tokens)[0]
        alike = VALUES if token[0][0].isdigit() else list(OPS) if token[0] in OPS else [other]
        new = choose.choice(
            [*[choose.choice(alike)] * 4, "", choose.choice([*SIGNS, *KEYWORDS, *VALUES]), f"{token[0]} {other}"]
        )
        text = text[: token.start()] + new + text[token.end() :]
    return text


def survives(seed, seen):
    """Whether the spec passes. `seen` spares building the same network twice."""
    path = Path("mutated.arch")
    sources = Sources(path, texts={path: mutated(seed)})
    try:
        network = elaborate(sources).network
    except ArchError as problem:
        assert problem.diagnostics and str(problem)
        return False
    report = Report(network)
    advise(report)
    formatted(sources.main)
    key = hash((repr([layer[:3] for layer in report.layers]), repr([op.module().key() for op in report.ops.values()])))
    if key not in seen:
        seen.add(key)
        with torch.device("meta"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            inputs = (torch.empty(2, *network.shapes[tensor].dims) for tensor in network.inputs.values())
            assert main_output(build(network).eval()(*inputs)).shape == (2, *report.output)
    return True


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_mutations(first):
    seen = set()
    assert 5 < sum(survives(seed, seen) for seed in range(first, first + 100)) < 60


if __name__ == "__main__":
    passed, known = 0, set()
    for seed in range(*map(int, sys.argv[1:3])):
        try:
            passed += survives(seed, known)
        except Exception as crash:
            print(f"seed {seed}: {crash!r:.300}", flush=True)
    print(f"{passed} passed check, as {len(known)} distinct networks")
