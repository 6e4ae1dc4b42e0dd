"""Reading outputs inside a network, and their ranks."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import TINY, make_folder

import archdsl
from archdsl.elaborate import elaborate
from archdsl.probes.features import find_steps
from archdsl.probes.ranks import Ranks
from archdsl.runtime import build, main_output


def test_features_are_what_hooks_see():
    plain, reader = (
        archdsl.load("expnet", depth=0.3),
        archdsl.features("expnet", ["weights", "stage2", "output"], depth=0.3),
    )
    reader.load_state_dict(plain.state_dict())
    seen = {}
    for name, module in plain.named_modules():
        if name.endswith(".weights") or name == "stage2":
            module.register_forward_hook(lambda module, inputs, y, name=name: seen.__setitem__(name, y))
    x = torch.randn(3, 3, 32, 32)
    seen["output"] = plain(x)
    outputs = pickle.loads(pickle.dumps(reader))(x)
    assert list(outputs) == list(seen)
    assert len(outputs) == 11
    torch.testing.assert_close(outputs, seen)


def test_labels_that_are_no_modules_and_steps_used_twice(net):
    path = net(
        "a: conv(4, 1) -> b: { relu -> add [identity, @a] } -> conv(4, 1) -> relu -> reuse a -> flatten -> linear(2)"
    )
    reader = archdsl.features(path, ["a", "a#2", "b", "2"])
    x = torch.randn(2, 4, 5, 7)  # the head, which takes only 8x8, doesn't run
    outputs, a = reader(x), reader.a(x)
    before_relu = reader.get_submodule("2")(a.relu() + a)
    torch.testing.assert_close(
        outputs, {"a": a, "b": a.relu() + a, "2": before_relu, "a#2": reader.a(before_relu.relu())}
    )
    outputs["b"].sum().backward()
    assert reader.a.weight.grad.any()
    with pytest.raises(archdsl.ArchError, match="did you mean 'flatten'"):
        archdsl.features(path, "flaten")


@pytest.mark.parametrize("name", ["siamese", "unet", "googlenet", "vit", "tcn"])
def test_the_last_feature_is_the_output(name):
    network = elaborate(name).network
    with torch.device("meta"):
        inputs = [torch.empty(2, *network.shapes[tensor].dims) for tensor in network.inputs.values()]
        assert (
            archdsl.features(name, "output").eval()(*inputs)["output"].shape
            == main_output(archdsl.load(name).eval()(*inputs)).shape
        )


def ranks_of(path, names, x, tolerance=1e-5, seed=0, **parameters):
    torch.manual_seed(seed)
    network = elaborate(path, parameters).network
    model = build(network)
    return {
        step.path: step for step in Ranks(model, network, find_steps(network, names), x.split(3), tolerance).steps
    }, model


@pytest.mark.parametrize("images", [1, 4, 20])
def test_ranks_match_numpy(net, images):
    path = net("a: conv(40, 3, padding = 1) -> b: relu -> c: avgpool(4) -> d: tokens -> e: flatten", "3x8x8")
    x = torch.randn(images, 3, 8, 8)
    x[0] = 1
    found, model = ranks_of(path, list("abcde"), x)
    outputs = model(x)
    outputs["d"] = outputs["d"].mT
    for name, y in outputs.items():
        matrices = y.detach().double().reshape(images, y.shape[1], -1).numpy()

        def rank(matrix):
            values = np.linalg.svd(matrix, compute_uv=False)
            return int((values > 1e-5 * values[0]).sum())

        assert found[name].per_image == list(map(rank, matrices))
        assert found[name].across_images == rank(np.concatenate(matrices, 1))
    # 40 maps that are linear in 27 pixel values and a bias; and 2x2 maps, which span 4 dimensions at most.
    assert found["a"].per_image[1:] == [28] * (images - 1)
    assert (found["c"].ceiling, found["c"].ceiling_across_images) == (4, min(40, 4 * images))


# Equations 15 and 16: both types share the 1x1 convolution and the NT unit.
BOTH_TYPES = """
from 'expnet.arch' import NT, Project
network Both(input = 3x16x16, width = 48, growth = 24, project = conv(growth, 1, bias = false)) {
    init 'kaiming'
    e: conv(width, 3, padding = 1, bias = false)
    p: project
    k: NT
    t1: concat [@p, @k]
    t2: concat [@e, @k]
}
"""


@pytest.mark.parametrize("seed", range(12))
def test_type_1_never_outranks_type_2(spec, seed):
    random = np.random.default_rng(seed)
    side, width, growth = map(int, random.integers((3, 4, 2), (17, 64, 48)))
    x = torch.from_numpy(random.standard_normal((4, 3, side, side), dtype=np.float32))
    found, _ = ranks_of(spec(BOTH_TYPES), ["t1", "t2"], x, seed=seed, input=(3, side, side), width=width, growth=growth)
    assert all(one <= two for one, two in zip(found["t1"].per_image, found["t2"].per_image, strict=True))
    assert found["t1"].across_images <= found["t2"].across_images


@pytest.mark.parametrize(("growth", "type_1", "type_2"), [(24, 48, 27 + 24), (40, 80, 27 + 40)])
def test_a_relu_before_the_projection_can_reverse_the_inequality(spec, growth, type_1, type_2):
    """The stem's maps span only 27 dimensions, and the proof needs the projection to stay inside that span."""
    settings = {"width": 2 * growth, "growth": growth, "project": f"Project({growth})"}
    x = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    found, _ = ranks_of(spec(BOTH_TYPES), ["t1", "t2"], x, **settings)
    assert (found["t1"].per_image, found["t2"].per_image) == ([type_1] * 2, [type_2] * 2)


def test_the_rank_grows_along_a_trained_stage_to_its_ceiling(cli, tmp_path):
    data = make_folder(tmp_path / "photos", sizes=((16, 16),))
    run = archdsl.train(
        "expnet", data, epochs=2, batch=8, lr=0.01, set={"growth": 8}, optimize=False, precision="float32", quiet=True
    )
    result = json.loads(cli("rank", run.folder, "--json").stdout)
    assert (result["images"], result["tolerance"], len(result["steps"])) == (6, 1e-5, 30)
    stage = [step for step in result["steps"] if step["path"].startswith("stage2")]
    assert [step["ceiling"] for step in stage] == [40, 48, 56] + [64] * 7
    assert [max(step["per_image"]) for step in stage] == [step["ceiling"] for step in stage]
    assert [step["across_images"] for step in stage] == [step["maps"] for step in stage]
    assert Path("ExpNet-rank.png").exists()


def test_rank_of_a_spec(cli, spec, tmp_path):
    make_folder(tmp_path / "photos")
    path = spec(TINY)
    text = cli("rank", path, "--data", "photos", "--at", "body", "--images", 5, "-o", "r.svg").stdout
    assert text.splitlines()[2].split()[:4] == ["body", "20", "1", "1"]
    assert "median of 5" in text
    assert "give --data" in cli("rank", path, code=1).output
    assert "no step 'concat'" in cli("rank", "lenet", "--data", "photos", "--input", "1x32x32", code=1).output
    assert "tolerance must be" in cli("rank", path, "--data", "photos", "--tolerance", "nan", code=1).output
    assert "not one image" in cli("rank", "siamese", "--data", "photos", code=1).output


def test_batches_are_what_the_run_was_scored_on(spec, tmp_path):
    settings = {"train.subset": 0.5, "train.score_every": 2, "train.validation": 0.1}
    run = archdsl.train(
        spec(TINY),
        make_folder(tmp_path / "photos"),
        epochs=3,
        set=settings,
        optimize=False,
        precision="float32",
        quiet=True,
    )
    assert ["test_loss" in epoch for epoch in run.metrics()] == [False, True, True]
    x, labels = map(torch.cat, zip(*archdsl.batches(run, batch=4), strict=True))
    loss = torch.nn.functional.cross_entropy(archdsl.load(run)(x), labels)
    assert loss.item() == pytest.approx(run.metrics()[-1]["test_loss"], rel=1e-4)
    ((_, labels),) = archdsl.batches(run, split="train")
    assert labels.bincount().tolist() == [4, 3, 3]  # half of the 21 that are not held out
