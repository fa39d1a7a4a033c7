"""Other producers' graphs, compiled and run, against ONNX Runtime."""

from pathlib import Path

import numpy as np
import pytest
from torch import nn

import poem_compile
import poem_runtime
from foreign_networks import BiPointNet, FloatPointNet, clouds, exported, in_onnx_runtime, parsed, prepared
from poem_compile.compare import compare

SAMPLES = Path(__file__).parent / "samples"
RANDOM = np.random.default_rng(0)


def compiled(source):
    return poem_runtime.load(poem_compile.compile(source, strict=True))


def packed(model):
    return [layer.packed for layer in model.manifest.layers]


@pytest.mark.parametrize(("segment", "symbolic", "shape"), [(False, (), (2, 3, 70)), (True, (0, 2), (3, 3, 131))])
def test_float_pointnet(segment, symbolic, shape):
    source = exported(prepared(lambda: FloatPointNet(segment), shape), (2, 3, 70), symbolic=symbolic)
    found, expected = compiled(source)(clouds(shape)), in_onnx_runtime(source, clouds(shape))
    assert found.shape == expected.shape
    # Batch norms fitted to 16 clouds magnify the rounding of sums taken in another order.
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("activation", [nn.Hardtanh, nn.ReLU])
def test_bipointnet(activation):
    """After a ReLU, half of all signs are exactly 0."""
    shape = (4, 77, 3)
    source = exported(prepared(lambda: BiPointNet(activation=activation), shape), shape, symbolic=(0, 1))
    model = compiled(source)
    assert packed(model) == [False, True, True, True, False]
    np.testing.assert_allclose(model(clouds(shape)), in_onnx_runtime(source, clouds(shape)), atol=1e-5)
    comparison = compare(model, source, clouds(shape))
    assert [finding.different for finding in comparison.findings[:-1]] == [0, 0, 0]


def test_brevitas():
    model, sample = compiled(SAMPLES / "brevitas.onnx"), np.load(SAMPLES / "brevitas.npz")
    assert packed(model) == [False, True, True, True, False]
    np.testing.assert_allclose(model(sample["clouds"]), sample["logits"], atol=1e-5)
    comparison = compare(model, SAMPLES / "brevitas.onnx", sample["clouds"].transpose(0, 2, 1))
    assert [finding.different for finding in comparison.findings[:-1]] == [0, 0, 0]
    assert not comparison.fault


def test_three_valued_signs_are_exact_at_odd_widths():
    """Inputs of 0, and sums of an even number of signs, both land exactly on a threshold."""
    widths = [6, 63, 64, 65, 1]
    weights = {f"w{n}": RANDOM.choice([-1.0, 1.0], widths[n : n + 2]) for n in range(4)}
    body = "p0 = Identity(x) " + " ".join(f"s{n} = Sign(p{n})  p{n + 1} = MatMul(s{n}, w{n})" for n in range(4))
    source = parsed(f"{body}  y = Concat<axis = 2>(p4, s2)", "float[B, N, 6] x", **weights)
    points = RANDOM.integers(-1, 2, (2, 150, 6)).astype(np.float32)
    model, expected = compiled(source), in_onnx_runtime(source, points)
    assert packed(model) == [True] * 4
    assert (expected[..., 1:] == 0).mean() > 0.03
    np.testing.assert_array_equal(model(points), expected)
    assert not compare(model, source, points).first_difference


def test_activations_and_a_one_hot_category():
    body = """
        p = MatMul(x, w)  a = Tanh(p)  b = Sigmoid(p)  c = Erf(p)  d = Softmax<axis = 1>(p)  e = Softplus(p)
        best = ArgMax<axis = 2>(p)  f = Cast<to = 1>(best)
        k = Unsqueeze(category, at1)  g = MatMul(k, table)  h = Add(p, g)  n = LayerNormalization(h, gain)
        y = Concat<axis = 2>(a, b, c, d, e, f, n)"""
    constants = {"w": RANDOM.normal(size=(3, 5)) * 3, "table": RANDOM.normal(size=(4, 5)), "gain": np.ones(5)}
    source = parsed(body, "float[B, N, 3] x, float[B, 4] category", at1=[1], **constants)
    points, model = clouds((2, 90, 3)), compiled(source)
    expected = in_onnx_runtime(source, points, np.eye(4, dtype=np.float32)[[3, 1]])
    np.testing.assert_allclose(model(points, [3, 1]), expected, rtol=1e-4, atol=1e-5)
    assert not compare(model, source, points, [3, 1]).fault
