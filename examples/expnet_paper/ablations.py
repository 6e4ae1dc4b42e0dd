"""FeaPro1 against FeaPro2, and the learned weights against a plain mean of the three kinds of map."""

from scale import SMALL_EXPNET, Experiment

experiment = Experiment(__doc__, ["cifar10"])
for data in experiment.data:
    experiment.sweep("expnet", data, {"unit": ["FeaPro1", "FeaPro2", "FeaPro2(learned = false)"]}, {}, SMALL_EXPNET)
experiment.report("ablations", x="unit")
