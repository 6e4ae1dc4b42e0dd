"""Table 4: the error against the number of FeaPro units. A depth of 1 is the paper's 30."""

from scale import SMALL_EXPNET, Experiment

experiment = Experiment(__doc__, ["cifar10", "cifar100"])
# 8, 15 and 30 units; or 15, 22, 30, 45 and 60.
depths = [0.25, 0.5, 1.0] if experiment.is_small else [0.5, 0.75, 1.0, 1.5, 2.0]
for data in experiment.data:
    experiment.sweep("expnet", data, {"depth": depths}, {}, SMALL_EXPNET)
experiment.report("table4", x="depth")
