"""What is known of one open spec, by character offset. Nothing here knows the protocol."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from lark import Token

from ..analysis import Report, advise
from ..diagnostics import ArchError, Diagnostic, Source, Span
from ..elaborate import Sources, elaborate
from ..elaborate.expressions import TENSOR_FACTS
from ..elaborate.operators import BUILTINS
from ..emit.reference import description, usage
from ..ir import Step, dims_text, walk
from ..ir.recipe import PARTS, Recipe
from ..ops import OPS
from ..syntax import KEYWORDS, Node, parse_file, string_value

DECLARATIONS = ("let", "function", "table", "block", "network", "alias")


class Document:
    def __init__(self, path: Path, texts: dict[Path, str]) -> None:
        """`texts` are those of all open files, which may differ from what is saved."""
        self.sources = Sources(path, texts=texts)
        self.source, self.program = self.sources.main, None
        try:
            self.program = elaborate(self.sources)
            self.problems = (*self.program.warnings, *self.program.recipe_errors)
        except ArchError as problem:
            self.problems = tuple(found for found in problem.diagnostics if found.code != "library")

    @cached_property
    def report(self) -> Report | None:
        return self.program and Report(self.program.network)

    def advice(self) -> list[Diagnostic]:
        return advise(self.report) if self.report else []

    @cached_property
    def steps(self) -> dict[Span, list[Step]]:
        """For each place in this file, the steps that it gave rise to."""
        if not self.program:
            return {}
        found: dict[Span, list[Step]] = {}
        for step in walk(self.program.network.body):
            is_call = getattr(step, "block", None) or hasattr(step, "op")
            if is_call and step.span.source.name == self.source.name:
                found.setdefault(step.span, []).append(step)
        return found

    def shapes(self) -> list[tuple[int, str]]:
        """Each step's end, and its output; a step that runs many times shows its first and last."""
        if not self.program:
            return []
        hints = []
        for span, steps in self.steps.items():
            shapes = list(dict.fromkeys(str(self.program.network.shapes[step.output]) for step in steps))
            if steps[0].path:
                hints.append((span.end, ", ".join(shapes) if len(shapes) < 3 else f"{shapes[0]} … {shapes[-1]}"))
        return sorted(hints)

    def word_at(self, offset: int) -> tuple[str, int]:
        """The word around `offset`, and where it starts."""
        start = max(0, offset - 200)
        found = re.finditer(r"\w+", self.source.text[start : offset + 200])
        word = next((word for word in found if word.start() <= offset - start <= word.end()), None)
        return (word[0], start + word.start()) if word else ("", offset)

    def hover(self, offset: int) -> str | None:
        word, start = self.word_at(offset)
        declared = self.definition(offset)
        parts = [f"```arch\n{declared.source_line.strip()}\n```"] if declared else []
        if word in OPS and not declared:
            parts = [f"```arch\n{usage(OPS[word])}\n```\n{description(OPS[word])}"]
        steps = next((steps for span, steps in self.steps.items() if span.start == start), [])
        if steps and self.report:
            rows = list(map(self.report.row, steps))
            first = rows[0]
            lines = [
                f"output {dims_text(first.output)}",
                f"{first.parameters:,} parameters",
                f"{first.macs:,} MACs",
            ]
            lines += [f"receptive field {first.field_text}"] if first.field_text else []
            parts.append("\n".join(f"- {line}" for line in lines))
            if len(rows) > 1:
                total = sum(row.parameters for row in rows)
                parts.append(f"That is the first of {len(rows)} uses, with {total:,} parameters in all.")
        return "\n\n".join(parts) or None

    def definition(self, offset: int) -> Span | None:
        word, start = self.word_at(offset)
        declarations = _parsed(self.source)
        around = next((node for node in declarations if node.meta.start_pos <= offset <= node.meta.end_pos), None)
        if around and around.data == "import_from" and offset < around.children[0].end_pos:
            return (file := self._imported(self.source, around)) and Span(file, 0, 0)
        is_label = bool(re.search(r"(@|\breuse\s+)$", self.source.text[max(0, start - 20) : start]))
        local = [token for token in _bindings(around, start, is_label) if token == word] if around else []
        if local:
            return Span(self.source, local[-1].start_pos, local[-1].end_pos)  # type: ignore[arg-type]
        return None if is_label else self._declared(self.source, word, ())

    def _declared(self, source: Source, name: str, visited: tuple[str, ...]) -> Span | None:
        if source.name in visited:
            return None
        for node in _parsed(source):
            if node.data in DECLARATIONS and node.children[0] == name:
                return Span(source, node.children[0].start_pos, node.children[0].end_pos)
            if node.data == "import_from" and name in node.children[1:] and (file := self._imported(source, node)):
                return self._declared(file, name, (*visited, source.name))
        return None

    def _imported(self, source: Source, node: Node) -> Source | None:
        with suppress(ArchError):
            return self.sources.imported(source, string_value(node.children[0]))
        return None

    def completions(self, offset: int) -> dict[str, str]:
        """Names with a few words on each. The text is half written, so this goes by its look and not by a parse."""
        text = self.source.text
        before = re.sub(r"\w*$", "", text[max(0, offset - 5000) : offset])
        own = re.split(r"(?m)^(?=block|network|train)", before)[-1]
        if re.search(r"(@|\breuse\s+)$", before):
            return dict.fromkeys(["in", *re.findall(r"(\w+):\s", own)], "label")
        found = dict.fromkeys(KEYWORDS, "keyword") | dict.fromkeys([*BUILTINS, *TENSOR_FACTS], "built in")
        found |= {name: kind for kind, name in re.findall(r"\b(let|block|network|table|for)\s+(\w+)", text)}
        found |= {
            name.strip(): "imported" for names in re.findall(r"\bimport\s+([\w ,]+)", text) for name in names.split(",")
        }
        found |= dict.fromkeys(re.findall(r"[(,]\s*([^\W\d]\w*)", own.partition("{")[0]), "parameter")
        callee = (re.findall(r"(\w+)\((?:[^()]|\([^()]*\))*$", own) or [""])[-1]
        if own.startswith("train"):
            fields = PARTS[callee].model_fields if callee in PARTS else Recipe.model_fields
            return (
                {f"{name} = ": "setting" for name in fields if name != "kind"}
                | dict.fromkeys(PARTS, "recipe part")
                | found
            )
        arguments = {f"{name} = ": f"argument of {callee}" for name in OPS[callee].signature()} if callee in OPS else {}
        return arguments | {name: usage(op) for name, op in OPS.items()} | found


def _parsed(source: Source) -> list[Node]:
    with suppress(ArchError):
        return parse_file(source)
    return []


def _bindings(declaration: Node, offset: int, labels: bool) -> list[Token]:
    """The labels, or else the local names, that are bound before `offset` and still hold there, innermost last."""
    found: list[Token] = []
    ahead: list[Token] = []  # a comprehension names its counter after using it
    node: Any
    for node in declaration.iter_subtrees_topdown():
        if labels:
            found += node.children[:1] if node.data == "labelled" else []
        elif not node.meta.empty and node.meta.start_pos <= offset <= node.meta.end_pos:
            children = [child for child in node.children if isinstance(child, Node)]
            found += [item.children[0] for child in children if child.data == "parameters" for item in child.children]
            found += [
                child.children[0]
                for child in children
                if child.data in ("let", "function") and child.meta.end_pos <= offset
            ]
            for loop in [node] if node.data == "loop" else [child for child in children if child.data == "clause"]:
                target = loop.children[0]
                names = list(target.scan_values(bool)) if isinstance(target, Node) else [target]
                found += names
                ahead += names if loop.data == "clause" else []
    return [token for token in found if (token.start_pos or 0) <= offset] + ahead
