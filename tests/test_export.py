import onnxruntime
import pytest
import torch
from comparing import shake

import archdsl
from archdsl.interop.export import export


@pytest.mark.parametrize(
    ("name", "parameters"), [("vgg11", {"input": (3, 32, 32), "norm": True}), ("expnet", {"depth": 0.2})]
)
def test_onnxruntime_gives_the_modules_outputs(tmp_path, name, parameters):
    model, x = shake(archdsl.load(name, **parameters)), torch.randn(5, 3, 32, 32)
    export(model, {"x": (3, 32, 32)}, tmp_path / "net.onnx")
    found = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"input": x.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(found), model(x), rtol=1e-3, atol=1e-4)


def test_an_exported_program_takes_any_batch(cli, net):
    cli("export", net("conv(2, 3) -> flatten -> linear(3)"), "-o", "net.pt2")
    assert [torch.export.load("net.pt2").module()(torch.randn(n, 4, 8, 8)).shape for n in (1, 9)] == [(1, 3), (9, 3)]


def test_weights_too_large_for_onnx_are_refused(tmp_path):
    with pytest.raises(archdsl.ArchError, match="2 GiB"):
        export(torch.nn.Linear(2**15, 2**14, device="meta"), {"x": (2**15,)}, tmp_path / "net.onnx")


def test_a_wrong_export_is_not_kept(tmp_path):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    with pytest.raises(archdsl.ArchError, match="differ"):
        export(Noisy(), {"x": (4,)}, tmp_path / "net.pt2")
    assert not list(tmp_path.glob("*pt2*"))
