"""onnxruntime and OpenVINO as peers in a benchmark, if they are installed."""

import tempfile
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from ..comparing import differences, outputs_of
from ..interop.export import onnx_program

Engine = Callable[[], list[Tensor]]
TOLERANCES = {"float32": 1e-2, "bf16": 0.3}


def _onnxruntime(file: Path, inputs: Sequence[Tensor], precision: str) -> Engine:
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = runtime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=False)}
    return lambda: list(map(torch.from_numpy, session.run(None, feed)))


def _openvino(file: Path, inputs: Sequence[Tensor], precision: str) -> Engine:
    settings = {
        "INFERENCE_PRECISION_HINT": "f32" if precision == "float32" else "bf16",  # its default is bf16 where it can
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = import_module("openvino").Core().compile_model(file, "CPU", settings).create_infer_request()
    feed = [x.numpy() for x in inputs]
    return lambda: list(map(torch.from_numpy, request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()))


def engines(model: nn.Module, inputs: Sequence[Tensor], precision: str) -> tuple[dict[str, Engine], list[str]]:
    """Those that run `model` on these inputs and agree with it, and why any other that is installed is left out."""
    makers = {"onnxruntime": _onnxruntime, "OpenVINO": _openvino} if precision == "float32" else {"OpenVINO": _openvino}
    makers = {name: make for name, make in makers.items() if find_spec(name.lower()) and find_spec("onnxscript")}
    found: dict[str, Engine] = {}
    problems = []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        file, expected = Path(folder, "model.onnx"), outputs_of(list(outputs_of(model(*inputs)).values()))
        for name, make in makers.items():
            try:
                if not file.exists():
                    onnx_program(model, tuple(inputs)).save(file)
                engine = make(file, inputs, precision)
                wrong = list(differences(outputs_of(engine()), expected, TOLERANCES[precision]).values())
            except Exception as problem:  # the exporter and the engines have no common error
                wrong = [str(problem).strip().splitlines()[0]]
            if wrong:
                problems.append(f"{name} is left out: {wrong[0]}")
            else:
                found[name] = engine
    return found, problems
