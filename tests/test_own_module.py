"""`train` on a plain nn.Module: it gets the fast path, and comes back as it was but for its weights."""

from pathlib import Path

import pytest
import torch
from photos import make_folder, make_table
from test_resume import assert_same_run, stop_at
from torch import nn

import archdsl
from archdsl import ArchError
from archdsl.fastpath.cpu.regions import Region

RECIPE = {"optimizer": "sgd", "freeze": ["norm"], "average": 0.5, "validation": 0.1}


class Net(nn.Module):
    def __init__(self, outputs=3, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.fc = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.Linear(36, outputs, bias)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu()
        return self.fc(x.view(len(x), -1))  # which fails on channels-last maps


def test_it_trains_on_the_fast_path_as_on_the_plain_one_and_resumes(fit, always_fast, monkeypatch):
    data, model, backward, passes = make_folder(Path("set"), 9), Net(), Region.run_backward, []
    monkeypatch.setattr(Region, "run_backward", lambda *given: passes.append(None) or backward(*given))
    before, seen = set(vars(model)), []
    fit(data, model, RECIPE, optimize=True, epochs=2, out="whole", on_epoch=lambda _: seen.append(len(passes)))
    assert seen[1] > seen[0]
    torch.testing.assert_close(model.state_dict(), fit(data, Net(), RECIPE, epochs=2).weights())
    assert set(vars(model)) == before and all(weight.requires_grad for weight in model.parameters())

    stop_at(monkeypatch, (1,))
    with pytest.raises(KeyboardInterrupt):
        fit(data, model := Net(), RECIPE, optimize=True, epochs=2, out="broken")
    assert set(vars(model)) == before
    archdsl.resume("broken", model=Net(), device="cpu")
    assert_same_run("whole", "broken")


def test_a_faulty_fast_path_is_not_used(fit, always_fast, monkeypatch, capsys):
    data, backward = make_folder(Path("set"), 5), Region.run_backward
    monkeypatch.setattr(Region, "run_backward", lambda *given: [g if g is None else -g for g in backward(*given)])
    found = fit(data, archdsl.optimize(model := Net()), RECIPE, optimize=True).weights()
    assert "disagrees with the plain module" in capsys.readouterr().err
    torch.testing.assert_close(found, fit(data, Net(), RECIPE).weights())
    assert "not optimised" not in archdsl.explain(model)


def test_resuming_a_finished_run_gives_the_module_its_weights(fit):
    run = fit(make_folder(Path("set"), 5), Net())
    archdsl.resume(run.folder, model=(model := Net()))
    torch.testing.assert_close(model.state_dict(), run.weights())


@pytest.mark.parametrize("bias", [True, False])
def test_a_regression_leaves_the_datas_units_in_its_weights(fit, bias):
    data, model, image = make_table(Path("set"), "regression", 20), Net(2, bias), "set/images/0.png"
    first = fit(data, model, lr=0.01)
    predict, twin = archdsl.predictor(first), Net(2, bias).eval()
    twin.load_state_dict(model.state_dict())
    expected = torch.tensor([[*predict(image)[0]["values"].values()]])
    torch.testing.assert_close(twin(predict.transform(image)[None]), expected, rtol=1e-5, atol=1e-5)
    assert fit(data, model, lr=0.01).metrics()[0]["train_loss"] < 1.1 * first.metrics()[0]["train_loss"]


def test_a_softmax_in_eval_mode_alone_is_refused(fit):
    class Serving(Net):
        def forward(self, x):
            return super().forward(x) if self.training else super().forward(x).softmax(1)

    with pytest.raises(ArchError, match="scores in training mode, but softmax in eval mode"):
        fit(make_folder(Path("set"), 5), Serving())
