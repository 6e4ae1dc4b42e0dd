"""The manual's specs, commands and programs work."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    found = {
        f"{page.stem}{number}": text
        for page in PAGES
        for number, text in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
    }
    return pytest.mark.parametrize("text", found.values(), ids=found)


@blocks("arch")
def test_specs(cli, spec, text):
    cli("check", spec(text))
    cli("fmt", "--check", "net.arch")


@blocks("sh")
def test_commands(cli, text):
    for line in text.splitlines():
        if line.startswith("archdsl"):
            cli(*shlex.split(line, comments=True)[1:])


@blocks("python")
def test_programs(text):
    exec(text, {})


def test_the_op_reference_is_current(cli):
    assert (ROOT / "docs/ops.md").read_text() == cli("list", "--ops").stdout


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
