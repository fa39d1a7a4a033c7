"""The layer-by-layer comparison must name a fault's layer, and must not blame the compiler for rounding."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import poem_compile
import poem_models
import poem_runtime
from foreign_networks import clouds, parsed
from poem_cli.main import main
from poem_compile.compare import compare
from poem_compile.frontend import import_onnx
from poem_compile.verify.twin import float_twin, open_session
from poem_models.geometry import ball_query, farthest_points, group, nearest
from poem_runtime.errors import PoemError

CLOUDS = clouds((3, 60, 3))
RANDOM = np.random.default_rng(0)
PARAMETERS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "minus": np.float32(-1),
    "points_axis": [1],
    "w1": RANDOM.normal(size=(3, 40)),
    "b1": RANDOM.normal(size=40) / 4,
    "w2": RANDOM.choice([-1.0, 1.0], (40, 33)),
    "b2": np.full(33, 0.5),
    "w3": RANDOM.choice([-1.0, 1.0], (33, 70)),
    "b3": np.full(70, -9.5),
    "w4": RANDOM.choice([-1.0, 1.0], (70, 5)),
}
BODY = """
    first = MatMul(x, w1)     a1 = Add(first, b1)   c1 = Greater(a1, zero)  s1 = Where(c1, one, minus)
    second = MatMul(s1, w2)   a2 = Add(second, b2)  c2 = Greater(a2, zero)  s2 = Where(c2, one, minus)
    third = MatMul(s2, w3)    pooled = ReduceMax<keepdims = 0>(third, points_axis)
    a3 = Add(pooled, b3)      c3 = Greater(a3, zero)  s3 = Where(c3, one, minus)
    y = MatMul(s3, w4)
"""


def network(**changes):
    return parsed(BODY, "float[B, N, 3] x", **PARAMETERS | changes)


def moved(name, channel, value):
    changed = PARAMETERS[name].copy()
    changed[channel] = value
    return network(**{name: changed})


@pytest.fixture(scope="module")
def program():
    return poem_compile.generate(import_onnx(network()))


@pytest.fixture(scope="module")
def model(program):
    return poem_runtime.load(poem_compile.package(program, import_onnx(network())))


def test_a_sound_artifact_has_every_bit_the_same(model):
    comparison = compare(model, network(), CLOUDS)
    assert [(finding.layer, finding.compared, finding.different) for finding in comparison.findings] == [
        ("first", 3 * 60 * 40, 0),
        ("second", 3 * 60 * 33, 0),
        ("third", 3 * 70, 0),
        ("output", 3 * 5, 0),
    ]
    assert not comparison.fault


def test_a_threshold_corrupted_by_one_count_is_a_fault_in_that_layer_alone(program, tmp_path, capsys):
    # Compiling with one bias moved by a count shows where that channel's threshold is stored.
    corrupted = poem_compile.generate(import_onnx(moved("b2", 7, 2.5))).constants
    assert 1 <= sum(a != b for a, b in zip(corrupted, program.constants, strict=True)) <= 2
    # The self-test is made from the moved network too, so it passes.
    artifact = poem_compile.package(replace(program, constants=corrupted), import_onnx(moved("b2", 7, 2.5)))
    artifact.save(tmp_path / "net.poem")
    onnx.save(network(), tmp_path / "net.onnx")
    np.save(tmp_path / "clouds.npy", CLOUDS)

    files = [str(tmp_path / name) for name in ("net.poem", "net.onnx", "clouds.npy")]
    assert main(["verify", files[0], "--against", files[1], "--data", files[2], "--json"]) == 1
    comparison = json.loads(capsys.readouterr().out)["comparison"]
    assert comparison["first_fault"] == comparison["first_difference"] == "second"
    assert [layer["verdict"] for layer in comparison["layers"]] == ["same", "fault", "same", "same"]
    signs = np.where(CLOUDS @ PARAMETERS["w1"] + PARAMETERS["b1"] > 0, 1, -1)
    assert comparison["layers"][1]["different"] == (signs @ PARAMETERS["w2"][:, 7] == -2).sum() > 0
    assert comparison["layers"][1]["distance"] == 1.5


def test_code_that_fails_its_self_test_is_an_error_and_can_be_debugged(program, tmp_path, capsys, monkeypatch):
    corrupted = replace(program, constants=poem_compile.generate(import_onnx(network(b2=np.full(33, 6.5)))).constants)
    monkeypatch.setattr(poem_compile.driver, "generate", lambda *_, **__: corrupted)
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "net.onnx")
    assert main(["compile", "net.onnx", "-o", "net.poem"]) == 1
    assert "fails its self-test; compile again with --dump DIR" in capsys.readouterr().err
    assert main(["compile", "net.onnx", "-o", "net.poem", "--dump", "why"]) == 1
    advice = capsys.readouterr().err.split("`")[1].replace("MODEL", "net.onnx")
    assert not (tmp_path / "net.poem").exists()
    assert main(advice.split()[1:]) == 1
    assert "FAULT, first in second" in capsys.readouterr().out


def test_a_rounding_flip_is_reported_and_leaves_later_layers_clean(model):
    # Put a point 2e-6 above a threshold, and move the threshold past it in the source alone.
    weights, bias = PARAMETERS["w1"][:, 0], PARAMETERS["b1"][0]
    points = CLOUDS[:1].copy()
    points[0, 0] = weights * (2e-6 - bias) / (weights @ weights)
    comparison = compare(model, moved("b1", 0, bias - 4e-6), points)
    assert [finding.verdict for finding in comparison.findings] == ["rounding", "same", "same", "same"]
    assert not comparison.fault
    assert "first: 1 of 2,400 bits flipped" in comparison.summary()


@pytest.mark.parametrize(("name", "value", "layer"), [("b1", 3.0, "first"), ("w4", 0.5, "output")])
def test_a_difference_in_a_real_layer_is_a_fault(model, name, value, layer):
    comparison = compare(model, moved(name, 0, value), CLOUDS)
    assert [finding.layer for finding in comparison.findings if finding.different] == [layer]
    assert f"FAULT, first in {layer}" in comparison.summary()


def test_another_model_is_refused(model):
    with pytest.raises(PoemError, match="compiled from another model"):
        compare(model, parsed(BODY.replace("s2", "other"), "float[B, N, 3] x", **PARAMETERS), CLOUDS)


def test_the_float_twin_has_the_artifacts_products(model):
    twin, feeds = float_twin(model.manifest.layers, 50)
    assert [array.shape for array in feeds.values()] == [(1, 3, 50)]
    assert [tuple(weights.dims[:2]) for weights in twin.graph.initializer[::2]] == [
        (40, 3),
        (33, 40),
        (70, 33),
        (5, 70),
    ]
    assert [array.shape for array in open_session(twin).run(None, feeds)] == [(1, 5, 1)]


class Neighbourhoods(nn.Module):
    """Signs before a grouping, on the edges of partly empty balls, and after a search among real features."""

    def __init__(self):
        super().__init__()
        self.embed, self.edge = nn.Linear(3, 12), nn.Linear(3, 9)
        self.first, self.second = torch.randn(21, 16).sign(), torch.randn(12, 10).sign()

    def forward(self, xyz):
        def sign(x):
            return torch.where(x > 0, 1.0, -1.0)

        features = self.embed(xyz)
        centres = group(xyz, farthest_points(xyz, 7))
        ball = ball_query(xyz, centres, 0.8, 6)
        edges = torch.cat([self.edge(group(xyz, ball) - centres[:, :, None]), group(features, ball)], 3)
        near = group(features, nearest(features, features, 4)) - features[:, :, None]
        return torch.cat([(sign(edges) @ self.first).amax((1, 2)), (sign(near) @ self.second).mean((1, 2))], 1)


def test_edges_and_neighbours():
    torch.manual_seed(0)
    source = poem_models.to_onnx(Neighbourhoods())
    model = poem_runtime.load(poem_compile.compile(source))
    # On a grid many distances are equal, and the two searches round them differently.
    comparison = compare(model, source, np.round(CLOUDS * 4) / 4)
    assert {(finding.unit, finding.compared // 3) for finding in comparison.findings} == {
        ("bits", 7 * 6 * 21),
        ("neighbours", 60 * 4),
        ("bits", 60 * 4 * 12),
        ("outputs", 26),
    }
    assert not comparison.fault, comparison.summary()

    (bias,) = (tensor for tensor in source.graph.initializer if tensor.name == "embed.bias")
    bias.raw_data = (onnx.numpy_helper.to_array(bias) + 0.5).tobytes()
    assert compare(model, source, CLOUDS).first_fault.compared == 3 * 7 * 6 * 21


def test_a_flip_of_a_sign_that_no_kernel_reports_sets_its_cloud_aside():
    def shifted(bias):
        return parsed("a = Add(x, b)  s = Sign(a)  y = MatMul(s, w1)", "float[B, N, 3] x", b=[bias], **PARAMETERS)

    model, points = poem_runtime.load(poem_compile.compile(shifted(1e-7))), CLOUDS.copy()
    points[0, 0, 0] = 0
    comparison = compare(model, shifted(-1e-7), points)
    assert (comparison.clouds, comparison.set_aside, comparison.fault) == (2, 1, False)
    assert compare(model, shifted(-0.1), points).fault


def test_a_float_network_is_not_said_to_have_the_same_bits():
    source = parsed("h = MatMul(x, w1)  y = ReduceMax<keepdims = 0>(h, points_axis)", "float[B, N, 3] x", **PARAMETERS)
    first, *_, last = compare(poem_runtime.load(poem_compile.compile(source)), source, CLOUDS).summary().splitlines()
    assert first == "compared 120 outputs with ONNX Runtime on 3 clouds of 60 points"
    assert last.startswith("no fault: the output") and last.endswith("so none were compared")


@pytest.mark.parametrize("head", ["w4", "real"])
def test_a_pooled_sign_of_scaled_weights_that_cancel_is_rounding_and_hides_no_fault(head):
    """Half of 40 inputs mismatch in some channel's best row. The count is then exactly 0, but a running sum is not."""
    body = f"""
        first = MatMul(x, w1)  c1 = Greater(first, zero)  s1 = Where(c1, one, minus)
        second = MatMul(s1, scaled)  c2 = Greater(second, zero)  s2 = Where(c2, one, minus)
        pooled = ReduceMax<keepdims = 0>(s2, points_axis)  y = MatMul(pooled, {head})
    """
    random = np.random.default_rng(1)
    scaled = random.choice([-1.0, 1.0], (40, 70)) * random.uniform(0.1, 1, 70)
    given = PARAMETERS | {"scaled": scaled, "real": random.normal(size=(70, 5))}
    source, points = parsed(body, "float[B, N, 3] x", **given), clouds((6, 2, 3))
    model = poem_runtime.load(poem_compile.compile(source))
    assert (np.abs(model(points) - open_session(source).run(None, {"x": points})[0]).max(axis=1) > 0.1).mean() > 0.5

    comparison = compare(model, source, points)
    assert (comparison.fault, comparison.set_aside, comparison.first_difference.layer) == (False, 0, "second")
    assert comparison.first_difference.verdict == "rounding"
    scaled[:, 3] *= -1
    assert compare(model, parsed(body, "float[B, N, 3] x", **given), points).fault


@pytest.mark.parametrize(("declared", "fault"), [("N", True), ("4", False)])
def test_an_artifact_that_takes_fewer_points_than_the_model_uses_is_a_fault(declared, fault):
    body = "h = MatMul(x, w1)  y = ReduceMax<keepdims = 0>(h, points_axis)"
    model = poem_runtime.load(poem_compile.compile(parsed(body, "float[B, 4, 3] x", **PARAMETERS)))
    comparison = compare(model, parsed(body, f"float[B, {declared}, 3] x", **PARAMETERS), CLOUDS[:, :4])
    assert comparison.fault == fault
    assert ("takes only 4 points, but the model uses 1,024" in comparison.summary()) == fault


def test_the_output_that_was_compiled_is_found_among_several():
    source = parsed(f"{BODY} opposite = Neg(y)", "float[B, N, 3] x", **PARAMETERS)
    source.graph.output.append(onnx.helper.make_tensor_value_info("opposite", onnx.TensorProto.FLOAT, ["B", 5]))
    comparison = compare(poem_runtime.load(poem_compile.compile(source, output="opposite")), source, CLOUDS)
    assert (comparison.fault, comparison.findings[-1].tensor) == (False, "opposite")
