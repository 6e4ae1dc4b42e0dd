"""From a PyTorch model to a spec, and back with its weights."""

from pathlib import Path

import torch
from torchvision.models import resnet18

import archdsl

original = resnet18().eval()
text = archdsl.from_module(original, input=(3, 224, 224))
print(text)

Path("imported.arch").write_text(text)
model = archdsl.load("imported.arch").eval()
model.load_state_dict(original.state_dict())
images = torch.randn(2, 3, 224, 224)
print("same outputs:", torch.allclose(model(images), original(images)))
