"""Networks in the idioms of research code: the standard 1-bit baselines, and the usual geometry code."""

import numpy as np
import onnx
import pytest
import torch

import binary_baselines
import poem_models
import usual_code
from poem_runtime.artifact import read
from speed import peers
from speed.artifacts import calibrated, compiled, ours, source
from speed.cache import ROOT, cached
from speed.clouds import clouds, source_of
from speed.peers import ONNX_RUNTIME, PYTORCH
from speed.timing import OURS

FLOAT = f"{OURS}, float form"
# Each network's class in `usual_code`, its sizes, and how many times the coordinates are repeated as its channels.
NETWORKS = {
    "pointnet2": ("PointNet2", (64, (512, 128), (32, 64), (0.2, 0.4)), 1),
    "pointnet2-scenes": ("PointNet2Scenes", (32, (512, 128), (32, 32), (0.2, 0.4)), 3),
    "pointmlp": ("PointMLP", (32, 4, 24), 1),
    "dgcnn": ("DGCNN", ((64, 64, 128, 256), 20), 1),
}


@pytest.mark.parametrize("name", binary_baselines.BASELINES)
def test_binary_baseline(name, timed):
    """Shortcuts depend on the weights, so the untrained import is held against our own network untrained."""
    inputs = clouds()

    def create():
        net = binary_baselines.BaselinePointNet(binary_baselines.BASELINES[name], (64, 128, 1024), (512, 256), 40)
        return calibrated(net, torch.from_numpy(inputs[::8]))

    model = peers.exported(name, create, [inputs[:1]])
    contenders = {name: ours(model, inputs), "ours": ours(source("pointnet-lite", "untrained"), inputs)}
    result = timed(contenders, 0.5, clouds=source_of("modelnet40"), weights="untrained")
    work = [(layer.multiply_adds.at(1024), layer.packed) for layer in read(compiled(model)).manifest.layers]
    packed = sum(count for count, is_packed in work if is_packed) / sum(count for count, _ in work)
    assert packed >= 0.95
    result.at_most(2, "time over our own PointNet's", 1 / result.speed_up(["ours"], name))
    result.conclude()


@pytest.mark.parametrize("name", NETWORKS)
def test_usual_code(name, timed):
    """The peers run the float network with the swapped geometry, since the usual sampling loop is slower still."""
    kind, sizes, repeats = NETWORKS[name]
    # The test clouds lie on a grid. PyTorch would break their many ties by how its expanded distances round.
    grid = clouds()[: peers.CLOUDS].transpose(0, 2, 1)
    inputs = np.tile(grid + np.random.default_rng(0).normal(0, 0.002, grid.shape).astype(np.float32), (1, repeats, 1))
    example, batches = torch.from_numpy(inputs[:4]), [[cloud[None]] for cloud in inputs]
    net = peers.seeded(lambda: getattr(usual_code.fresh_copy(), kind)(*sizes))
    net = calibrated(poem_models.replace_geometry(net, quiet=True), example)

    def exported(form, create):
        def write(path):
            onnx.save(poem_models.to_onnx(create(), example), path)

        return cached(f"own-{name}-{form}.onnx", [ROOT / "models", ROOT / "tests" / "usual_code.py"], write, sizes)

    real = exported("float", lambda: net)
    binary = exported("binary", lambda: calibrated(poem_models.binarize(net, example=example, quiet=True), example))
    contenders = {
        OURS: ours(binary, inputs),
        FLOAT: ours(real, inputs),
        ONNX_RUNTIME: peers.in_onnx_runtime(real, batches),
        PYTORCH: peers.in_pytorch(lambda x: y[0] if isinstance(y := net(x), tuple) else y, batches),
    }
    errors = np.abs(contenders[FLOAT].first_answer() - contenders[PYTORCH].first_answer()[0])
    assert errors.max() < 0.05
    result = timed(contenders, clouds=source_of("modelnet40"), weights="untrained")
    result.at_least(1, "float form's speed-up over ONNX Runtime", result.speed_up([ONNX_RUNTIME], of=FLOAT))
    result.at_least(4, "speed-up over the faster of ONNX Runtime and PyTorch", result.speed_up())
    result.conclude()
