"""Writing a network as ONNX or as a PyTorch exported program."""

import json
import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..comparing import differences, outputs_of
from ..diagnostics import error
from ..ir import MAIN
from ..runtime import joined
from ..support.extras import require
from ..support.files import replacing

TOLERANCE = 1e-3
MAX_ONNX_BYTES = 2**31  # of one protobuf message


def export(
    model: nn.Module,
    shapes: dict[str, tuple[int, ...]],
    path: Path,
    about: Mapping[str, Any] | None = None,
    example: Callable[[Tensor], Tensor] = lambda noise: noise,
) -> float:
    """Write `model` for any batch size, and return the relative error of the file's outputs against its own.

    The file carries each value of `about` as JSON. `example` makes an input of normal noise.
    """
    write = {".onnx": _onnx, ".pt2": _program}.get(path.suffix.lower())
    if write is None:
        raise error("export", f"can't export to {path.name}: the file must end in .onnx or .pt2")
    model.eval()
    random = torch.Generator().manual_seed(0)

    def inputs(batch: int) -> dict[str, Tensor]:
        return {name: example(torch.randn(batch, *shape, generator=random)) for name, shape in shapes.items()}

    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        # With one sample the batch size would be fixed at 1.
        exported = write(model, inputs(2), scratch, {key: json.dumps(value) for key, value in (about or {}).items()})
        gap = 0.0
        for batch in (1, 3):
            sample = inputs(batch).values()
            with torch.no_grad():
                expected, found = (run(*sample) for run in (model, exported))
            if problems := differences(outputs_of(_by_name(found)), outputs_of(_by_name(expected)), TOLERANCE):
                raise error("export", f"the exported network's {next(iter(problems.values()))}, so it was not kept")
            expected, found = joined(expected).flatten(), joined(found).flatten()
            gap = max(gap, float((found - expected).norm() / expected.norm().clamp(min=1e-12)))
    return gap


def _by_name(outputs: Any) -> dict[str, Tensor]:
    return outputs if isinstance(outputs, dict) else {MAIN: outputs}


def _any_batch(example: dict[str, Tensor]) -> tuple[dict[int, Any], ...]:
    return ({0: torch.export.Dim("batch")},) * len(example)


def _program(model: nn.Module, example: dict[str, Tensor], path: Path, about: dict[str, str]) -> Callable[..., Any]:
    with path.open("wb") as file:
        program = torch.export.export(model, (*example.values(),), dynamic_shapes=_any_batch(example))
        torch.export.save(program, file, extra_files=about)
    with path.open("rb") as file:
        return torch.export.load(file).module()


def onnx_program(model: nn.Module, inputs: tuple[Tensor, ...], **options: Any) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(model, inputs, **options, verbose=False)


def _onnx(model: nn.Module, example: dict[str, Tensor], path: Path, about: dict[str, str]) -> Callable[..., Any]:
    if sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) >= MAX_ONNX_BYTES:
        raise error("limit", "these weights pass the 2 GiB that one ONNX file can hold", hint="export to a .pt2 file")
    require("onnxscript", "onnx", "exporting to ONNX")
    runtime = require("onnxruntime", "onnx", "exporting to ONNX")
    inputs, result = list(example) if len(example) > 1 else ["input"], model(*example.values())
    outputs = list(result) if isinstance(result, dict) else ["output"]
    names = {"input_names": inputs, "output_names": outputs}
    program = onnx_program(model, (*example.values(),), **names, dynamic_shapes=_any_batch(example))
    program.model.metadata_props.update(about)
    path.write_bytes(program.model_proto.SerializeToString())
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])

    def run(*tensors: Tensor) -> dict[str, Tensor]:
        found = session.run(None, {name: tensor.numpy() for name, tensor in zip(inputs, tensors, strict=True)})
        return dict(zip(outputs, map(torch.from_numpy, found), strict=True))

    return run
