"""The manual's specs, commands and programs work."""

import re
import shlex
from pathlib import Path
from unittest.mock import patch

import pytest

import archdsl
from archdsl.cli import main
from archdsl.fastpath.cpu.rules import RULES
from archdsl.kernels.cpu import registry
from archdsl.kernels.cpu.activations import ACTIVATIONS
from archdsl.ops import OPS
from archdsl.ops.code import HELPERS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)


def commands(text):
    return [shlex.split(line, comments=True)[1:] for line in text.splitlines() if line.startswith("archdsl ")]


def follow(page, cli):
    """Does what a reader would, and returns what the commands printed."""
    printed = []
    for language, text in blocks(page):
        if language == "arch":
            named = re.match(r"# (\S+\.arch)\n", text)
            Path(name := named[1] if named else "net.arch").write_text(text)
            assert cli("check", name).stdout.endswith(": ok\n")
            cli("fmt", "--check", name)
        elif language == "sh":
            printed += [cli(*command).output for command in commands(text)]
        elif language == "python":
            exec(text, {"__name__": "manual"})
        elif language == "text":
            for name, *arguments in commands(text):
                main.commands[name].make_context(name, arguments)
    return printed


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page != TUTORIAL], ids=lambda page: page.stem
)
def test_a_page_works(cli, page):
    with (
        patch.dict(OPS),
        patch.dict(HELPERS),
        patch.dict(RULES),
        patch.dict(ACTIVATIONS),
        patch.object(registry, "IMPLEMENTATIONS", registry.implementations()[:]),
    ):
        follow(page, cli)


def test_the_tutorial_works_as_it_says(cli):
    printed = "".join(follow(TUTORIAL, cli))
    assert float(re.search(r"top-1 ([\d.]+)%", printed)[1]) > 80
    assert "3 of 4 runs to train" in printed
    assert cli("check", "mine.arch", "--input", "3x64x64", code=1).stdout.strip() in TUTORIAL.read_text()


def test_each_command_has_an_example_and_is_in_the_manual(cli):
    for name in main.commands:
        assert f"Example: archdsl {name}" in " ".join(cli(name, "--help").stdout.split())
        assert f"`{name}" in (ROOT / "docs/commands.md").read_text()
    assert [name for name in archdsl.__all__ if name not in (ROOT / "docs/python.md").read_text()] == []


def test_the_op_reference_is_current(cli):
    assert (ROOT / "docs/ops.md").read_text() == cli("list", "--ops").stdout


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
