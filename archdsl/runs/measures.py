"""The figures that runs report, and how each is shown."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Measure(NamedTuple):
    title: str
    is_share: bool = True

    def text(self, value: float | None) -> str:
        if value is None:
            return "-"
        if self.is_share:
            return f"{value:.2%}"
        return f"{value:,.3f}" if abs(value) >= 0.1 else f"{value:.3g}"


# A plot shows the first that its runs have.
MEASURES = {
    "error": Measure("error"),
    "miou": Measure("mIoU"),
    "map": Measure("mAP"),
    "mae": Measure("MAE", is_share=False),
    "loss": Measure("loss", is_share=False),
    "accuracy": Measure("accuracy"),
    "top5_accuracy": Measure("top-5"),
    "balanced_accuracy": Measure("balanced accuracy"),
    "pixel_accuracy": Measure("pixel accuracy"),
    "precision": Measure("precision"),
    "recall": Measure("recall"),
    "f1": Measure("F1"),
    "micro_f1": Measure("micro F1"),
    "average_precision": Measure("average precision"),
    "iou": Measure("IoU"),
    "dice": Measure("Dice"),
    "rmse": Measure("RMSE", is_share=False),
    "r2": Measure("R²", is_share=False),
}


def headline(epoch: Mapping[str, Any], split: str) -> str | None:
    """The one figure that stands for a split in an epoch's metrics, whatever the task."""
    return next((name for name in ("accuracy", "miou", "map", "mae", "loss") if f"{split}_{name}" in epoch), None)


def totals(metrics: Mapping[str, float | None]) -> list[tuple[str, str]]:
    """The title and the text of each figure, with the loss last."""
    names = sorted(metrics, key=lambda name: name == "loss")
    return [
        ("top-1" if name == "accuracy" else MEASURES[name].title, MEASURES[name].text(metrics[name])) for name in names
    ]


def class_rows(per_class: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """A table of the classes that occur or are predicted. A class's accuracy is its recall, so that stands once."""
    counts = {"samples": "Images", "pixels": "Pixels"}
    columns = [name for name in next(iter(per_class.values())) if name != "accuracy"]
    titles = [counts.get(name) or MEASURES[name].title for name in columns]
    rows = [["Target" if "mae" in columns else "Class", *(title[0].upper() + title[1:] for title in titles)]]
    for label, own in per_class.items():
        if any(own[name] is not None for name in columns if name not in counts):
            rows.append([label, *(f"{own[n]:,}" if n in counts else MEASURES[n].text(own[n]) for n in columns)])
    return rows
