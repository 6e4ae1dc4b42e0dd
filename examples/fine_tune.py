"""Train on one data set, then fit a new head to another that comes as a torch Dataset."""

from torchvision.datasets import FakeData

import archdsl

first = archdsl.train("resnet20", "shapes", epochs=1, set={"units": 1})
mine = FakeData(200, (3, 48, 48), num_classes=3)
recipe = {"units": 1, "train.freeze": ["stem", "stage1"]}
second = archdsl.train("resnet20", mine, pretrained=first, reset="fc", epochs=1, set=recipe)
print(second.metrics()[-1], archdsl.load(second).fc)
