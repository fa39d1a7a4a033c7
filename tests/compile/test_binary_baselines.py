"""The standard 1-bit layers run packed, and give ONNX Runtime's answer."""

import numpy as np
import pytest
import torch

import poem_compile
import poem_runtime
from binary_baselines import BASELINES, BaselinePointNet
from foreign_networks import clouds, exported, in_onnx_runtime, prepared
from poem_compile.compare import compare


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_runs_packed(name):
    shape = (4, 50, 3)
    source = exported(prepared(lambda: BaselinePointNet(BASELINES[name]), shape), shape, symbolic=(0, 1), opset=17)
    model = poem_runtime.load(poem_compile.compile(source, strict=True))
    assert [layer.packed for layer in model.manifest.layers] == [False, True, True, True, False]
    np.testing.assert_allclose(model(clouds(shape)), in_onnx_runtime(source, clouds(shape)), atol=1e-5)
    assert not compare(model, source, clouds(shape)).fault


def test_the_rounding_that_an_estimator_leaves_in_weights_is_no_obstacle():
    net = prepared(lambda: BaselinePointNet(BASELINES["bi-real"], (256, 256), (8,)), (2, 9, 3))
    net.points[1][0].weight.data = torch.from_numpy(np.random.default_rng(0).standard_t(3, (256, 256)) / 50).float()
    assert poem_compile.compile(exported(net, (2, 9, 3)), strict=True).manifest.layers[1].packed


@pytest.mark.parametrize("name", ["xnor_net", "bi_real", "ste_round"])
def test_other_producers_baselines_run_packed(shared, name):
    layers = poem_compile.compile(shared / "cases" / f"{name}.onnx", strict=True).manifest.layers
    assert all(layer.packed for layer in layers[1:-1])
