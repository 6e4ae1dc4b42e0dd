"""What run.json holds, and reading that of an earlier format."""

from typing import Any

from ..ir.frozen import Frozen
from ..ir.recipe import Preprocessing, Recipe

FORMAT = 2


class Settings(Frozen):
    """With the network, all that decides a run's result. Every field here is part of the run's identity."""

    task: str
    classes: tuple[str, ...]  # or the names of the tags, or of the numbers that it predicts
    input: tuple[int, ...] | dict[str, tuple[int, ...]]
    recipe: Recipe  # with whatever preprocessing the pretrained weights brought
    digests: dict[str, str]  # of the content of the data, and of any pretrained weights, Python module and loss
    seed: int
    precision: str
    optimize: bool
    pretrained: str | None
    reset: tuple[str, ...]

    @property
    def has_own_module(self) -> bool:
        return "module" in self.digests

    @property
    def has_own_loss(self) -> bool:
        return "loss" in self.digests


class Outputs(Frozen):
    """How the network's outputs are read, as measured before the first step."""

    # For each output that isn't plain scores, what it ends in. A run of format 1 doesn't say.
    endings: dict[str, str] | None = None
    class_weights: tuple[float, ...] = ()
    # A regression's outputs are multiplied by `std` and added to `mean`.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()


class Module(Frozen):
    """A plain nn.Module that was trained in place of a spec."""

    parameters: int


class Record(Settings):
    """The settings, what follows from them, and where things were."""

    format: int = FORMAT
    spec: str  # this and the files in `imports` are relative to the run folder
    imports: tuple[tuple[str, str, str], ...]  # a file, the text of its import, and the file that it means
    network: str
    module: Module | None = None
    overrides: dict[str, str]
    preprocessing: Preprocessing | None  # None where a Dataset's tensors are used as they are
    outputs: Outputs
    data: str | None  # None for torch Datasets
    data_dir: str | None
    tensorboard: bool
    versions: dict[str, str]


def migrated(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of the current format. `format` stays, as it says how much the run knows of its data."""
    if fields["format"] > 1:
        return fields
    kept = {name: value for name, value in fields.items() if name != "data_fingerprint"}
    return kept | {
        "task": "classification",
        "input": fields["preprocessing"]["input"],
        "digests": {"names": fields["data_fingerprint"]},
        "reset": (),
        "outputs": {},
        "preprocessing": {**fields["preprocessing"], "coarse": True},
    }
