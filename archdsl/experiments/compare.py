"""The table that `compare` prints."""

import json
from collections.abc import Sequence
from typing import Any

from ..diagnostics import error
from ..emit.table import aligned, csv_table, duration, html_table, latex_table, markdown_table
from ..runs.comparison import EPOCHS, Spread, Variant, variants_of
from ..runs.folder import RunFolder
from ..runs.measures import MEASURES, headline


class Comparison:
    """Finished runs, with a row for each variant. Printed, it is a table."""

    def __init__(self, runs: Sequence[RunFolder]) -> None:
        self.unfinished = [run for run in runs if not run.is_finished()]
        self.variants = variants_of(run for run in runs if run not in self.unfinished)
        if not self.variants:
            hint = f"carry on with: archdsl train --resume {runs[0].folder}" if runs else None
            raise error("run", "there is no finished run to compare", hint=hint)
        held_out = [
            f"{split}_{name}"
            for variant in self.variants
            for split in ("val", "test")
            if (name := headline(variant.histories[0][1][-1], split))
        ]
        names = sorted({"train_loss", *(name.replace("_accuracy", "_error") for name in held_out)})
        self.measures = sorted(names, key=lambda name: ("train", "val", "test").index(name.partition("_")[0]))

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Shares are from 0 to 1, and `sd` is None for one seed."""
        return [
            {"settings": variant.labels, "runs": [str(run.folder) for run in variant.runs], **self._figures(variant)}
            for variant in self.variants
        ]

    def _figures(self, variant: Variant) -> dict[str, Any]:
        design = variant.design
        figures: dict[str, Any] = {"epochs": variant.runs[0].record.recipe.epochs, "seeds": len(variant.seeds)}
        for name in self.measures:
            figures[name], figures[f"{name}_sd"] = variant.result(name) or (None, None)
        return figures | {"parameters": design.parameters, "macs": design.macs, "seconds": variant.seconds}

    def _cells(self) -> tuple[list[list[str]], range]:
        """The rows of text, and which columns hold figures."""
        names = [name for name in self.variants[0].labels if name != EPOCHS]
        rows = [[*names, "Epochs", "Seeds", *map(_title, self.measures), "Parameters", "MACs", "Time"]]
        for variant in self.variants:
            figures = self._figures(variant)
            results = (_spread_text(variant.result(name), name) for name in self.measures)
            counts = [
                "" if figures[n] is None else f"{figures[n]:,}" for n in ("epochs", "seeds", "parameters", "macs")
            ]
            labels = (variant.labels[name] for name in names)
            rows.append([*labels, *counts[:2], *results, *counts[2:], duration(variant.seconds)])
        return rows, range(len(names), len(rows[0]))

    def text(self, form: str = "table") -> str:
        """`form` is table, markdown, latex, csv or json."""
        if form == "json":
            return json.dumps(self.rows)
        if form == "csv":
            rows = [{**variant.labels, **self._figures(variant)} for variant in self.variants]
            return csv_table([rows[0].keys(), *(row.values() for row in rows)])
        writers: dict[str, Any] = {"table": aligned, "markdown": markdown_table, "latex": latex_table}
        if form not in writers:
            raise error("argument", f"there is no format {form!r}", hint="use table, markdown, latex, csv or json")
        return writers[form](*self._cells())

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return html_table(*self._cells())


def _title(name: str) -> str:
    split, _, quantity = name.partition("_")
    measure = MEASURES[quantity]
    return f"{split.title()} {measure.title}{' %' if measure.is_share else ''}"


def _spread_text(spread: Spread | None, name: str) -> str:
    measure = MEASURES[name.partition("_")[2]]
    return " ± ".join(measure.text(number).removesuffix("%") for number in spread or () if number is not None)
