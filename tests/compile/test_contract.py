"""What "the same answer" means for the pretrained PointNet, in four parts."""

import numpy as np
import pytest
import torch

import poem_compile
import poem_models
from poem_compile.compare import compare
from poem_compile.verify.twin import open_session
from poem_models.data import load
from poem_runtime.devices.runner import load_anywhere
from tiny_models import require


@pytest.fixture(scope="module")
def net():
    return poem_models.load("pointnet-modelnet40")


@pytest.fixture(scope="module")
def source(net):
    return poem_models.to_onnx(net)


@pytest.fixture(scope="module")
def artifact(source):
    return poem_compile.compile(source, strict=True)


@pytest.fixture(scope="module")
def shapes():
    points = load("shapes").points
    return points[:: len(points) // 8][:8]


def in_pytorch(net, clouds):
    with torch.no_grad():
        return np.concatenate([net(batch).numpy() for batch in torch.from_numpy(clouds).split(4)])


@pytest.mark.parametrize(("target", "emulator"), [("host", ""), ("aarch64", "qemu-aarch64"), ("armv7", "qemu-arm")])
def test_given_the_same_bits_integer_layers_are_exact_and_real_ones_agree_to_rounding(
    source, artifact, shapes, target, emulator
):
    if emulator:
        require(emulator)
        artifact, shapes = poem_compile.compile(source, target), shapes[:2]
    comparison = compare(load_anywhere(artifact), source, shapes)
    exact = [finding for finding in comparison.findings if finding.allowed is None]
    # Of 15 signs, only the first of each of the three encoders follows a real product.
    assert len(comparison.findings) == 15 + 1
    assert len(exact) == 12
    assert [finding.different for finding in exact] == [0] * len(exact)
    assert max(finding.relative_distance for finding in comparison.findings) < 1e-5, comparison.summary()


def test_where_no_bit_flips_the_logits_are_pytorchs(net, artifact, shapes):
    differences = np.abs(load_anywhere(artifact)(shapes) - in_pytorch(net, shapes)).max(axis=1)
    assert np.median(differences) < 1e-5


def test_on_real_clouds_it_scores_and_agrees_as_well_as_onnx_runtime(net, source, artifact, shared):
    split = load(shared / "data" / "modelnet40_test.npz")
    clouds, truth = split.points[::5], split.labels[::5]
    session = open_session(source)
    ours, pytorchs = load_anywhere(artifact)(clouds).argmax(1), in_pytorch(net, clouds).argmax(1)
    runtimes = np.array([session.run(None, {"points": cloud[None]})[0].argmax() for cloud in clouds])
    assert abs((ours == truth).mean() - (pytorchs == truth).mean()) <= 0.003
    assert (ours == pytorchs).mean() >= (runtimes == pytorchs).mean() - 0.005


def test_the_bytes_do_not_depend_on_the_batch_the_threads_or_the_run(artifact, shapes):
    alone = np.stack([load_anywhere(artifact)(cloud) for cloud in shapes])
    for threads in (1, 2, 5):
        model = load_anywhere(artifact, threads)
        assert model(shapes).tobytes() == model(shapes[::-1])[::-1].tobytes() == alone.tobytes()
