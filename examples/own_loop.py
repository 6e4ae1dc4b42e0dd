"""A spec in a training loop of one's own."""

import torch
import torch.nn.functional as F

import archdsl

model = archdsl.load("expnet", input=(3, 16, 16), classes=2, depth=0.2, optimize=True)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

for step in range(30):
    labels = torch.randint(2, (16,))
    images = torch.randn(16, 3, 16, 16) + labels[:, None, None, None]
    loss = F.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 9:
        print(f"step {step + 1}: loss {loss.item():.3f}")
