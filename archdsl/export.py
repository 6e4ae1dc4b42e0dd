"""Writing a network as ONNX or as a PyTorch exported program."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from .diagnostics import error
from .extras import require
from .files import replacing

TOLERANCE = 1e-3


def export(model: nn.Module, shape: tuple[int, ...], path: Path) -> float:
    """Write `model` for any batch size, and return the relative error of the file's outputs against its own."""
    write = {".onnx": _onnx, ".pt2": _program}.get(path.suffix.lower())
    if write is None:
        raise error("export", f"can't export to {path.name}: the file must end in .onnx or .pt2")
    model.eval()
    random = torch.Generator().manual_seed(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        # With one sample the batch size would be fixed at 1.
        exported = write(model, torch.randn(2, *shape, generator=random), scratch)
        with torch.no_grad():
            samples = [torch.randn(batch, *shape, generator=random) for batch in (1, 3)]
            expected, found = (torch.cat([run(x) for x in samples]) for run in (model, exported))
        gap = float((found - expected).norm() / expected.norm().clamp(min=1e-12))
        if not gap <= TOLERANCE:
            raise error(
                "export", f"the exported network's outputs differ from the module's by {gap:.2%}, so it was not kept"
            )
    return gap


def _any_batch() -> tuple[dict[int, object]]:
    return ({0: torch.export.Dim("batch")},)


def _program(model: nn.Module, example: Tensor, path: Path) -> Callable[[Tensor], Tensor]:
    with path.open("wb") as file:
        torch.export.save(torch.export.export(model, (example,), dynamic_shapes=_any_batch()), file)
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _onnx(model: nn.Module, example: Tensor, path: Path) -> Callable[[Tensor], Tensor]:
    require("onnxscript", "onnx", "exporting to ONNX")
    runtime = require("onnxruntime", "onnx", "exporting to ONNX")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            model,
            (example,),
            input_names=["input"],
            output_names=["output"],
            dynamic_shapes=_any_batch(),
            verbose=False,
        )
    assert program
    path.write_bytes(program.model_proto.SerializeToString())
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0])
