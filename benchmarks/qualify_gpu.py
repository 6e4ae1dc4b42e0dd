"""Qualifies a GPU with no download: the CUDA tests, and then the training benchmark.

python benchmarks/qualify_gpu.py
"""

import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]

if not torch.cuda.is_available():
    sys.exit("PyTorch sees no GPU")
# torch.compile's three modes would take far longer than all the rest, so speed.py times them only on its own.
for arguments in (["-m", "pytest", "-q", "-n", "0", "-m", "cuda"], ["benchmarks/speed.py", "training", "--no-compile"]):
    if code := subprocess.call([sys.executable, *arguments], cwd=ROOT):
        sys.exit(code)
