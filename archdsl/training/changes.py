"""Whether a run's data is still what it started with, and going on without an image that went bad."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ..data.images import UnreadableError
from ..data.samples import DataSet, listed
from ..data.splits import with_held_out
from ..data.survey import manifest, names_digest, surveyed
from ..diagnostics import ArchError, error
from ..runs import RunFolder
from ..runs.folder import HELD_OUT, MANIFEST, UNREADABLE
from ..support.files import write_text
from .fitting import Looked


def data_files(held_out: dict[str, list[str]], digests: np.ndarray) -> dict[str, str | bytes]:
    return {HELD_OUT: json.dumps(held_out, indent=1), MANIFEST: digests.tobytes()}


def _unreadable(run: RunFolder) -> list[str]:
    path = run.folder / UNREADABLE
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else []


@contextmanager
def noting_unreadable(run: RunFolder) -> Iterator[None]:
    """Only a file that the run itself failed to read may be missing, or another, when it resumes."""
    try:
        yield
    except UnreadableError as problem:
        mend = "replace the file with a good copy"
        if run.record.format > 1:
            write_text(run.folder / UNREADABLE, json.dumps(sorted({*_unreadable(run), os.path.realpath(problem.path)})))
            mend = "replace the file, or remove it with any mask or row that it has"
        hint = f"{mend}; then carry on with: archdsl train --resume {run.folder}"
        raise ArchError(problem.diagnostics[0]._replace(hint=hint)) from None


def _stored_manifest(run: RunFolder) -> np.ndarray:
    return np.frombuffer((run.folder / MANIFEST).read_bytes(), "<u8")


def _differs_only_in(bad: list[str], run: RunFolder, found: Looked) -> bool:
    if not (bad and found.data.root):
        return False
    before = _stored_manifest(run)
    files = [
        {os.path.realpath(path) for path in ([item, samples.masks[index].path] if samples.masks else [item])}
        for _, samples in sorted(found.data.splits.items())
        for index, item in enumerate(samples.items)
    ]
    new = [files[index] for index in np.isin(found.manifest, before, invert=True).nonzero()[0]]
    gone, removed = np.isin(before, found.manifest, invert=True).sum(), set(bad).difference(*files)
    return gone <= len(new) + len(removed) and all(own.intersection(bad) for own in new)


def divided_if_own(run: RunFolder, data: DataSet) -> DataSet:
    """Data that holds the run's training images is divided as it was, wherever it lies. Other data stays whole."""
    record, held_out = run.record, run.held_out()
    if not (held_out and data.root and all(split in data.splits for split in record.recipe.splits)):
        return data
    trained = replace(data, splits={split: data.splits[split] for split in record.recipe.splits})
    names = [name for _, samples in sorted(trained.splits.items()) for name in samples.names(data.root)]
    if not (kept := _still_there(held_out, names)):
        return data
    if record.format == 1:
        is_own = tuple(data.classes) == record.classes
    else:  # other images may have the same names
        held = {name for own in kept.values() for name in own}
        is_known = np.isin(manifest(surveyed(trained)), _stored_manifest(run))
        is_own = any(known and name not in held for known, name in zip(is_known, names, strict=True))
    return with_held_out(data, record.recipe, kept) if is_own else data


def _still_there(held_out: dict[str, list[str]], names: Iterable[str]) -> dict[str, list[str]]:
    there = set(names)
    return {split: kept for split, own in held_out.items() if (kept := [name for name in own if name in there])}


def data_to_resume(run: RunFolder, found: Looked) -> tuple[DataSet, bool]:
    """The data divided as before. And whether it has changed in a way that is allowed, for `adopt` to record."""
    record, whole, held_out = run.record, found.data, run.held_out()
    if record.format == 1:
        data = with_held_out(whole, record.recipe, held_out)
        # Its Datasets' classes may have had no names.
        has_classes = tuple(whole.classes) == record.classes or record.data is None
        if names_digest(data) == record.digests["names"] and has_classes:
            return data, False
    elif found.digest == record.digests["data"]:
        return with_held_out(whole, record.recipe, held_out), False
    elif tuple(whole.classes) == record.classes and _differs_only_in(_unreadable(run), run, found):
        names = (name for split in record.recipe.splits for name in whole.splits[split].names(whole.root))
        return with_held_out(whole, record.recipe, _still_there(held_out, names)), True
    hint = f"to go on with other images, start a new run with --pretrained {run.folder}"
    raise error("data", f"the images and labels of {whole.name} are not those that this run started with", hint=hint)


def adopt(run: RunFolder, data: DataSet, found: Looked) -> str:
    """Record the data as it is now, and say what happened. The run then equals none that had only one of the two."""
    bad, before = _unreadable(run), run.record.digests
    digests = before | {"data": found.digest, "earlier data": before.get("earlier data", "") + before["data"]}
    run.record = run.record.model_copy(update={"digests": digests})
    run.write(data_files(data.held_out, found.manifest))
    (run.folder / UNREADABLE).unlink()
    return f"going on with the data as it is now, after the change of {listed(bad)}"
