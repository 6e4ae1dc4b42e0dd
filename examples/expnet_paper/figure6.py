"""Figure 6: ExpNet's learning curves. The small scale is the whole network on the whole set, for 24 epochs."""

from scale import Experiment

experiment = Experiment(__doc__, ["cifar10"], seeds=1)
for data in experiment.data:
    experiment.sweep("expnet", data, {}, {}, {"train.subset": 1.0, "train.epochs": 24, "train.score_every": 1})
experiment.report("figure6", x="epoch")
