"""poemnet-scene: what its answers may depend on, and that every form of it gives them."""

from functools import cache

import numpy as np
import pytest
import torch

import poem_compile
import poem_models
import poem_runtime
from poem_compile.compare import compare
from poem_compile.verify.twin import open_session
from poem_models.eager import support
from poem_runtime.errors import PoemError
from poem_runtime.preparation.scenes import network_inputs, usable_values
from poem_runtime.preparation.tables import table_of

MAP = {"cell": 1.0, "widths": [32, 32, 64], "columns": [1, 8]}
SENSOR = {"cell": 0.4, "widths": [32, 64], "columns": [2], "sensor": True, "gauged": 3}


def landscape(count=3000, size=(40, 30), seed=0):
    """Hills with blocks on them, on the steps of 2^-10 that the input pipeline rounds a map to, and a channel."""
    rng = np.random.default_rng(seed)
    xy = rng.random((count, 2)) * size
    z = np.sin(xy / 7).sum(1) + 4 * (xy % 13 < 5).all(1) + rng.normal(0, 0.1, count)
    return np.float32(np.round(np.column_stack([xy, z, rng.random(count)]) * 1024) / 1024)


@cache
def network(sensor):
    torch.manual_seed(0)
    net = poem_models.create("poemnet-scene", 5, channels=4, **(SENSOR if sensor else MAP))
    for layer in net.modules():
        if hasattr(layer, "momentum"):
            layer.momentum = 1.0
    answer(net, landscape())
    return net.eval()


@torch.no_grad()
def answer(net, scan):
    return net(torch.from_numpy(scan)[None])[0].numpy()


def share_alike(found, expected):
    """A flipped bit changes the points around it, and rounding changes the last places of all."""
    return (abs(found - expected).max(1) < 1e-4).mean()


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    exported, path = poem_models.to_onnx(network(False)), tmp_path_factory.mktemp("scene") / "map.poem"
    poem_compile.compile(exported, strict=True).save(path)
    return exported, path


def test_every_form_gives_the_same_answer(compiled, monkeypatch):
    (exported, path), scan = compiled, landscape(seed=1)
    model, expected = poem_runtime.load(path), answer(network(False), scan)
    assert len(np.unique(expected.argmax(1))) > 1
    assert share_alike(model(scan), expected) > 0.9
    assert share_alike(open_session(exported).run(None, {"points": scan[None]})[0][0], expected) > 0.9
    assert not compare(model, exported, scan[None]).fault
    assert poem_runtime.load(path, threads=3)(scan).tobytes() == model(scan).tobytes()
    monkeypatch.setattr(support, "available", lambda: False)
    assert share_alike(answer(network(False), scan), expected) > 0.9


def test_neither_the_order_nor_the_origin_of_a_map_changes_a_bit(compiled):
    model, scan, order = poem_runtime.load(compiled[1]), landscape(), np.random.default_rng(0).permutation(3000)
    np.testing.assert_array_equal(model(scan[order]), model(scan)[order])
    np.testing.assert_array_equal(model(scan + np.float32([-700, 3, 41, 0]) * network(False).grid), model(scan))


def test_no_point_beyond_the_reach_changes_a_tile(compiled):
    model, scan, net = poem_runtime.load(compiled[1]), landscape(12000, (120, 20)), network(False)
    assert (net.grid, net.reach) == (8, 24)
    inside, whole = abs(scan[:, 0] - 60) < 4, model(scan)

    def tile(overlap):
        seen = (scan[:, 0] >= 56 - overlap) & (scan[:, 0] < 64 + overlap)
        return model(scan[seen])[inside[seen]]

    np.testing.assert_array_equal(tile(net.reach), whole[inside])
    assert not np.array_equal(tile(net.reach - 2 * net.grid), whole[inside])


def test_a_sweeps_intensity_may_have_any_unit_or_be_missing():
    scan = landscape()
    expected = answer(network(True), scan)
    np.testing.assert_array_equal(answer(network(True), scan * np.float32([1, 1, 1, 256])), expected)
    without = answer(network(True), scan * np.float32([1, 1, 1, 0]))
    assert np.isfinite(without).all() and share_alike(without, expected) < 0.5


def test_a_batch_is_labelled_scan_by_scan():
    scans = np.stack([landscape(500, seed=seed) for seed in (1, 2)])
    with torch.no_grad():
        found = network(True)(torch.from_numpy(scans))
    np.testing.assert_array_equal(found[1], answer(network(True), scans[1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cell": 0}, "cell must be a number above 0"),
        ({"widths": [64, 32]}, "as wide as the one before it or twice"),
        ({"columns": []}, "columns must list 1 to 8"),
        ({"neighbours": 28}, "at most 27"),
        ({"channels": 4, "gauged": 3}, "in a sensor's frame"),
        ({"categories": 2}, "not the parts of objects"),
        ({"task": "classify"}, "has no task 'classify'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(PoemError, match=message):
        poem_models.create("poemnet-scene", 5, **options)


@pytest.mark.parametrize(
    ("name", "file"),
    [("poemnet-driving", "driving/train/07_000004.laz"), ("poemnet-aerial", "aerial/train/0770_6278_c.laz")],
)
def test_the_shipped_models_know_their_training_scans(shared, name, file):
    net, cloud = poem_models.load(name), poem_runtime.read_cloud(shared / "scenes" / file)
    steps, scene = net.description.preprocessing, net.description.scene
    values, usable = usable_values(table_of(cloud, steps, scene=scene), steps, scene, None)
    labels = scene.labels_by_code
    truth = np.array([labels.get(code, -1) for code in cloud.classes[usable].tolist()])
    assert (answer(net, network_inputs(values, steps, scene)).argmax(1) == truth)[truth >= 0].mean() > 0.85
