"""What the scripts share: their options, the two scales, and where results go."""

import argparse
from pathlib import Path

import torch

import archdsl

# On CIFAR-10 this is 5,000 training images. The test split stays whole, so it is scored only at the end.
SMALL_RECIPE = {"train.subset": 0.1, "train.epochs": 10, "train.score_every": 10}
SMALL_EXPNET = {"growth": 16, "depth": 0.5}


class Experiment:
    def __init__(self, description, paper_data, seeds=3):
        parser = argparse.ArgumentParser(description=description)
        scale = "paper" if torch.cuda.is_available() else "small"
        parser.add_argument("--scale", choices=["paper", "small"], default=scale, help=f"default: {scale}")
        parser.add_argument("--data", nargs="+", help=f"default: {' '.join(paper_data)}; at the small scale, cifar10")
        parser.add_argument("--data-dir")
        parser.add_argument("--out", type=Path, default=Path("runs/expnet-paper"), help="the scripts share runs here")
        parser.add_argument("--seeds", type=int, default=seeds)
        parser.add_argument("--epochs", type=int)
        parser.add_argument("--device", nargs="+", default=(), help="default: every GPU, or the CPU")
        parser.add_argument("--dry-run", action="store_true", help="check and cost every variant, and train none")
        self.options = vars(parser.parse_args())
        self.is_small = self.options.pop("scale") == "small"
        self.options["precision"] = "float32" if self.is_small else "auto"
        self.data = self.options.pop("data") or (["cifar10"] if self.is_small else paper_data)
        self.runs = []

    def sweep(self, spec, data, vary, settings, small):
        """`small` holds the settings that shrink the network, or that replace the small scale's own."""
        settings = settings | (SMALL_RECIPE | small if self.is_small else {})
        settings = {name: value for name, value in settings.items() if name not in vary}
        try:
            sweep = archdsl.sweep(spec, data, vary=vary, set=settings, **self.options)
        except archdsl.ArchError as problem:
            raise SystemExit(problem) from None
        if self.options["dry_run"]:
            print(sweep, end="\n\n")
        self.runs += sweep.runs

    def report(self, name, x=None):
        """Prints the table and saves it, with a plot along `x`."""
        if self.options["dry_run"]:
            return
        table = archdsl.compare(self.runs)
        print(table)
        stem = self.options["out"] / f"{name}-{'small' if self.is_small else 'paper'}"
        stem.with_suffix(".md").write_text(table.text("markdown") + "\n", encoding="utf-8")
        if x:
            archdsl.plot(self.runs, stem.with_suffix(".png"), x=x)
