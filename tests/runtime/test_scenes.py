"""Whole scans: the generated pipeline against its NumPy meaning, and tiles against the scan in one piece."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from poem_runtime import PoemError, load
from poem_runtime.clouds import Cloud
from poem_runtime.execution import scenes
from poem_runtime.execution.predict import Predictor
from poem_runtime.format.description import UP_AXES, Description, Scene
from poem_runtime.tiling import Grid, spill, tiles_of
from scene_files import CORNER, by_intensity, linear_model, neighbourly, scene_description, town


def awkward_scans(frame):
    for seed in range(25):
        random = np.random.default_rng(seed)
        rows = random.choice([1, 2, 255, 257, 1030, 5000])
        table = random.uniform(-1, 1, (rows, 3)) * random.choice([3, 30]) + CORNER * (frame != "sensor" and seed % 2)
        for spoilt, columns in ((0, slice(3)), (np.nan, 0), (-np.inf, 1), (3e38, 2), (9000, 2)):
            table[1:][random.random(rows - 1) < random.choice([0, 0, 0.003, 0.4]), columns] = spoilt
        yield table.astype(random.choice(["f4", "f8"])), "z" if seed % 3 else UP_AXES[seed // 3 % 6]


@pytest.mark.parametrize("frame", ["sensor", "map", "blocks"])
def test_the_kernels_give_the_labels_of_their_numpy_meaning(frame):
    model = load(linear_model(scene_description(frame)))
    interpreted = replace(model.predictor, compiled=None, compiled_scene=None)
    for table, up in awkward_scans(frame):
        found, expected = model.predict(table, up=up), interpreted.predict(table, 0, up)
        assert_array_equal(found.labels, expected.labels)
        assert (found.dropped, found.confidence) == (expected.dropped, pytest.approx(expected.confidence, rel=1e-4))
        assert found.dropped == np.count_nonzero(found.labels < 0)


def test_a_block_is_labelled_as_a_cloud_of_its_own():
    description = scene_description("blocks")
    points, _ = town(4000, 30)
    labels = load(linear_model(description)).predict(points).labels
    plain = load(linear_model(replace(description, scene=None)))
    for corner in ((0, 0), (20, 10)):
        inside = ((points[:, :2] - CORNER[:2]).round(2) // 10 * 10 == corner).all(1)
        assert_array_equal(labels[inside], plain.predict(points[inside]).labels)
        assert len(set(labels[inside])) > 1


def tiled_predictor(most, forward=neighbourly):
    return Predictor(forward, scene_description(), 3, True, max_points=most)


@pytest.mark.parametrize("order", ["shuffled", "by x", "wide keys"])
def test_tiles_leave_no_seams(monkeypatch, order):
    monkeypatch.setattr(spill, "RUN_POINTS", 3000)
    monkeypatch.setattr(scenes, "POINTS_AT_ONCE", 1000)
    monkeypatch.setattr(spill, "FEW_SQUARES", 0 if order == "wide keys" else spill.FEW_SQUARES)
    points, _ = town(20_000, 120)
    points = points[np.argsort(points[:, 0])] if order == "by x" else points
    points[::97] = np.nan
    sizes = []

    def watched(clouds, categories):
        sizes.append(clouds.shape[1])
        return neighbourly(clouds, categories)

    found, expected = tiled_predictor(4000, watched).predict(points), tiled_predictor(10**6).predict(points)
    assert_array_equal(found.labels, expected.labels)
    assert found.dropped == expected.dropped == 207
    assert len(sizes) > 8 and max(sizes) <= 4000 and sum(sizes) < 2.5 * len(points)


def test_tiles_hold_fewer_points_where_each_has_a_voxel_of_its_own():
    def largest_tile(points):
        records = np.rec.fromarrays([*points.T, np.arange(len(points))], names="x,y,z,row").view(np.ndarray)
        grid = Grid(replace(scene_description().scene, cell=1.0), (("x", 1), ("y", 1)), 200_000, 9)
        return max(len(tile.records) for tile in tiles_of([records], grid))

    points = np.random.default_rng(0).random((100_000, 3))
    assert 12_000 < largest_tile(points * [1000, 1000, 50]) < 23_000
    assert largest_tile(points * [80, 80, 1]) == 100_000


def test_a_scan_on_its_side_is_tiled_across_its_ground():
    points, _ = town(6000, 100)
    found = tiled_predictor(2000).predict(points[:, [0, 2, 1]] * [1, 1, -1], 0, "y")
    assert_array_equal(found.labels, tiled_predictor(10**6).predict(points).labels)


def test_sites_far_apart_and_strays_keep_their_precision():
    points, _ = town(600, 30)
    alone = tiled_predictor(10**6).predict(points).labels
    far = np.concatenate([points, points + np.array([400_000, 0, 0]), [[1, 1, 1]]])
    assert_array_equal(tiled_predictor(10**6).predict(far).labels[:-1], np.tile(alone, 2))
    table = np.c_[far, np.arange(len(far)) % 6 * 64, np.zeros((len(far), 2))]
    assert_array_equal(load(by_intensity()).predict(table).labels, np.arange(len(far)) % 6)


def test_a_square_too_dense_for_one_tile_is_shared_among_several():
    points, _ = town(5000, 14)
    records = np.rec.fromarrays([*points.T, np.arange(5000)], names="x,y,z,row").view(np.ndarray)
    grid = Grid(scene_description().scene, (("x", 1), ("y", 1)), 700)
    found = [tile._replace(records=tile.records.copy()) for tile in tiles_of(np.array_split(records, 7), grid)]
    assert max(len(tile.records) for tile in found) <= 700
    assert sorted(np.concatenate([tile.records["row"][tile.core] for tile in found])) == list(range(5000))


def test_channels_that_a_scan_lacks():
    points, _ = town(60)
    cloud = Cloud(points - CORNER, intensity=np.arange(60, dtype=">u2") % 6 * 64)
    assert_array_equal(load(by_intensity()).predict(cloud).labels, np.arange(60) % 6)
    assert not load(by_intensity("sensor")).predict(cloud.points).labels.any()
    with pytest.raises(PoemError, match="needs intensity"):
        load(by_intensity()).predict(cloud.points)


def test_a_large_scan_of_missing_returns_is_refused():
    with pytest.raises(PoemError, match="all 3,000 points are missing"):
        tiled_predictor(1000).predict(np.zeros((3000, 3)))


def test_a_sensor_model_refuses_a_map():
    with pytest.raises(PoemError, match="sensor's frame"):
        load(by_intensity("sensor")).predict(town(60)[0])


def test_a_scene_survives_json_and_is_checked():
    description = scene_description(aliases=((5, 3),), countable=(2,))
    assert Description.from_json(description.to_json()) == description
    for wrong in ({"codes": (1, 1)}, {"codes": (1,), "countable": (1,)}, {"codes": (1,), "grid": 0}):
        with pytest.raises(PoemError):
            Scene(**{"grid": 1} | wrong)
