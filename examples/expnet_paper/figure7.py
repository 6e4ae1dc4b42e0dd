"""Figure 7: the error against the number of parameters, which we change by the growth."""

from scale import SMALL_EXPNET, Experiment

experiment = Experiment(__doc__, ["cifar10", "cifar100", "svhn"])
growths = [8, 16, 32] if experiment.is_small else [12, 16, 24, 32, 48, 64]
for data in experiment.data:
    experiment.sweep("expnet", data, {"growth": growths}, {}, SMALL_EXPNET)
experiment.report("figure7", x="parameters")
