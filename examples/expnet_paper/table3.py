"""Table 3: ExpNet against VGG, ResNet, DenseNet, All-CNN and Highway, with and without augmentation."""

from scale import SMALL_EXPNET, Experiment

# The paper trains every network with ExpNet's recipe. Each rival keeps its own rate, and gets a short warm-up.
SHARED_RECIPE = {
    "train.optimizer.nesterov": True,
    "train.optimizer.weight_decay": 1e-4,
    "train.schedule": "steps(at = [50%, 75%], warmup = 1%)",
    "train.batch": 64,
    "train.normalize": "mean",
}
SLIM_VGG = [16, 16, "M", 32, 32, "M", 64, 64, 64, "M", 128, 128, 128, "M", 128, 128, 128, "M"]
RIVALS = {  # for each spec: what it is given at both scales, and what shrinks it
    "vgg": ({"norm": True}, {"config": SLIM_VGG, "hidden": 256}),
    "resnet_cifar": ({"units": 18}, {"units": 2}),
    "densenet_bc100": ({}, {"depths": [3, 3, 3]}),
    "allcnn": ({}, {"widths": [32, 64]}),
    "highway": ({}, {"widths": [16, 32, 64], "units": 2}),
}

experiment = Experiment(__doc__, ["cifar10", "cifar100", "svhn"])
for data in experiment.data:
    is_svhn = data == "svhn"
    vary = {"train.augment": ["[]"] if is_svhn else ["[flip, translate(4)]", "[]"]}
    length = {"train.epochs": 40, "train.splits": ["train", "extra"]} if is_svhn else {"train.epochs": 300}
    experiment.sweep("expnet", data, vary, length, SMALL_EXPNET)
    for spec, (settings, small) in RIVALS.items():
        experiment.sweep(spec, data, vary, SHARED_RECIPE | length | settings, small)
experiment.report("table3")
