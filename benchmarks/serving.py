"""Holds a snapshot of timm's trained ResNet-50 to the plain module: on real photographs, and under load.

python benchmarks/serving.py FOLDER    # of JPEGs. It downloads the weights.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import timm
import torch
from PIL import Image

import archdsl

THREADS, CALLS, ROUNDS = 4, 10_000, 5


@torch.no_grad()
def main(folder: str) -> None:
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([transform(Image.open(file).convert("RGB")) for file in sorted(Path(folder).rglob("*.jpg"))])
    served = archdsl.optimize(model, inference=True)
    found, expected = (torch.cat([each(batch) for batch in images.split(25)]) for each in (served, model))
    print(f"{int((found.argmax(1) == expected.argmax(1)).sum())} of {len(images)} predictions agree")

    # Small crops in batches of three sizes, so that the calls overlap as often as they can.
    inputs = [images[index : index + 1 + index % 3, :, 96:128, 96:128].contiguous() for index in range(30)]
    answers = [model(x) for x in inputs]

    def is_wrong(call: int) -> bool:
        return not torch.allclose(served(inputs[call % 30]), answers[call % 30], rtol=1e-3, atol=1e-3)

    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(ROUNDS):
            wrong = sum(pool.map(is_wrong, range(CALLS // ROUNDS)))
            print(f"{wrong} of {CALLS // ROUNDS} outputs wrong; {psutil.Process().memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1])
