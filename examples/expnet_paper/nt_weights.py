"""Draws the weights that each NT unit of a trained ExpNet gives its three kinds of map, by depth and by class."""

import argparse

import torch
from matplotlib.figure import Figure

import archdsl
from archdsl.runs import RunFolder

KINDS = ["3x3, then 1x1", "3x3, then 3x3", "3x3, then max pool"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("-o", "--output", default="nt-weights.png")
parser.add_argument("--images", type=int, default=2000)
options = parser.parse_args()

model = archdsl.features(options.run, "weights")
with torch.no_grad():
    batches = [(model(x), labels) for x, labels in archdsl.batches(options.run, images=options.images)]
units = [".".join(path.split(".")[:2]) for path in batches[0][0]]
weights = torch.cat([torch.stack(list(outputs.values()), 1) for outputs, _ in batches])  # image, unit, kind
labels = torch.cat([labels for _, labels in batches])
present, mean = labels.unique().tolist(), weights.mean(0)
by_class = torch.stack([weights[labels == label].mean(0) for label in present]) - mean
print(f"Mean weights: {', '.join(f'{kind} {share:.2f}' for kind, share in zip(KINDS, mean.mean(0), strict=True))}")
print(f"Standard deviation over images: median {weights.std(0).median():.1e}, most {weights.std(0).max():.1e}")
print(f"The most that a class moves a weight: {by_class.abs().max():.1e}")

figure = Figure((9, 8.5), layout="constrained")
top, *panels = figure.subplots(4, sharex=True)
names, limit = RunFolder.open(options.run).record.classes, float(by_class.abs().max())
for index, (kind, axes) in enumerate(zip(KINDS, panels, strict=True)):
    top.bar(units, mean[:, index], bottom=mean[:, :index].sum(1), label=kind)
    image = axes.imshow(by_class[..., index], "RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    axes.set_ylabel(kind)
    axes.set_yticks(range(len(present)), [names[label] for label in present], fontsize=7, parse_math=False)
top.set(ylabel="mean weight", ylim=(0, 1))
top.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
panels[-1].tick_params("x", labelrotation=90, labelsize=8)
figure.colorbar(image, ax=panels, label="a class's weight, less the mean", shrink=0.6)
figure.savefig(options.output, dpi=120)
