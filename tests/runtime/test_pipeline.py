"""The generated pipeline against its NumPy meaning, and both against what a user expects of a scan."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from scipy.stats import chisquare

from poem_runtime import PoemError, load
from poem_runtime.clouds import Cloud
from poem_runtime.format.description import UP_AXES, Calibration, Preprocessing
from poem_runtime.preparation.pipeline import prepare
from tiny_models import CLASSIFIER, SEGMENTER, compiled

UTM = np.array([500_000, 5_400_000, 300])
CAREFUL = replace(
    CLASSIFIER,
    preprocessing=Preprocessing(1024, "centre", "y", ("colors", "intensity"), scales=(255, 64), least_points=50),
    calibration=Calibration(2.0, 0.7),
)
UNSCALED = replace(SEGMENTER, preprocessing=Preprocessing(96, "none", channels=("intensity", "normals", "colors")))


@cache
def model_of(description):
    return load(compiled(description))


def awkward_scans(width, count=60):
    """Every mixture of size, repeats, missing returns, strays, position and type."""
    for seed in range(count):
        random = np.random.default_rng(seed)
        rows = random.choice([1, 2, 17, 95, 96, 97, 256, 257, 1000, 1030, 5000])
        table = random.uniform(-1, 1, (rows, width)) * random.choice([0, 1, 1, 1, 200], width)
        table[:, 3:] = abs(table[:, 3:]) * random.choice([1, 300])
        table[: random.integers(7), :3] *= 10 ** random.uniform(0, 3)
        table = np.round(table * 4) if random.random() < 0.2 else table
        table[:, :3] += UTM * (random.random() < 0.3)
        table = table[random.integers(rows // random.choice([1, 30]) + 1, size=rows) % rows] if seed % 4 == 0 else table
        for spoilt, columns in ((0, slice(3)), (np.nan, random.integers(width)), (-np.inf, 1), (3e38, width - 1)):
            table[1:][random.random(rows - 1) < random.choice([0, 0, 0.003, 0.6]), columns] = spoilt
        yield table.astype(random.choice(["f4", "f8"])), random.choice(UP_AXES), *(random.random(2) < 0.4).tolist()


@pytest.mark.parametrize("description", [CLASSIFIER, SEGMENTER, CAREFUL, UNSCALED])
def test_the_kernels_give_the_bits_of_their_numpy_meaning(description):
    predictor = model_of(description).predictor
    for table, up, organised, raw in awkward_scans(predictor.width):
        arguments = table, len(table) % 2 * predictor.per_point, str(up), organised, raw
        try:
            *expected, confidence, unknown = predictor.interpret(*arguments)
        except PoemError as error:
            with pytest.raises(PoemError, match=str(error)):
                predictor.compiled(*arguments)
            continue
        found = predictor.compiled(*arguments)
        for value, wanted in zip(found[1:4], expected[1:], strict=True):
            assert_array_equal(value, wanted)
        assert_array_equal(found[0], expected[0])
        assert found[4:] == (pytest.approx(confidence, rel=1e-5), unknown)


@pytest.mark.parametrize("frame", ["svd", "moment"])
def test_frames_agree_to_rounding(frame):
    steps = Preprocessing(96, channels=("normals",), frame=frame)
    model = model_of(replace(CLASSIFIER, preprocessing=steps))
    for count in (40, 700):
        table = np.random.default_rng(count).exponential((3, 2, 1, 1, 1, 1), (count, 6))
        assert_allclose(model.predict(table).inputs, prepare(table, steps).inputs, atol=1e-6)
    assert np.isfinite(model.predict(np.ones((1, 6))).inputs).all()


def box(count, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 3)) * [3, 2, 1]


def painted(points, colors=51, intensity=16):
    return np.column_stack([points, np.broadcast_to(colors, (len(points), 3)), np.broadcast_to(intensity, len(points))])


def test_the_order_of_the_keys_is_pinned():
    """Stored artifacts carry this order, and `eval` must go on agreeing with them."""
    assert prepare(np.arange(1.0, 25).reshape(8, 3), Preprocessing(5)).rows.tolist() == [4, 1, 3, 2, 5]


def test_the_order_of_the_points_changes_nothing():
    model = model_of(SEGMENTER)
    for table, *_ in awkward_scans(3, 30):
        if np.nan_to_num(table).any():
            order = np.random.default_rng(0).permutation(len(table))
            first, second = model.predict(table, 1), model.predict(table[order], 1)
            assert_array_equal(first.inputs, second.inputs)
            assert_array_equal(first.labels[order], second.labels)


def test_any_leading_run_of_a_sensors_grid_is_a_uniform_sample():
    beam, column = np.divmod(np.arange(64 * 1024), 1024)
    rows = prepare(np.column_stack([column / 16, np.ones_like(beam), beam]), Preprocessing()).rows
    assert len(set(rows)) == 1024
    for leading in (256, 1024):
        assert chisquare(np.bincount(beam[rows[:leading]] // 16 * 4 + column[rows[:leading]] // 256)).pvalue > 0.01


def test_a_small_cloud_is_filled_by_cycling_through_its_distinct_points():
    inputs = model_of(CLASSIFIER).predict(np.tile(box(40), (3, 1))).inputs
    assert len(np.unique(inputs[:40], axis=0)) == 40
    assert_array_equal(inputs[40:], inputs[:56])


@pytest.mark.parametrize("radii", [[1.5], [1.5] * 5, [3, 3], [1.5, 1.8, 2.2, 2.7, 3.3], [1.5, 100, 100, 100, 1e20]])
def test_strays_change_nothing(radii):
    model, points = model_of(CAREFUL), box(1000) + UTM
    reach = np.linalg.norm(points - points.mean(0), axis=1).max()
    strays = points.mean(0) + np.outer(radii, [0.6, 0, 0.8]) * reach + box(len(radii)) / 100
    assert_array_equal(
        model.predict(painted(np.vstack([strays, points]))).inputs, model.predict(painted(points)).inputs
    )


def test_a_sparse_limb_and_a_detached_part_are_no_strays():
    limb = np.column_stack([np.zeros((12, 2)), np.linspace(2, 12, 12)])
    for other in (limb, box(30, 1) + 20):
        assert len(prepare(np.vstack([box(900), other]), Preprocessing()).rows) == 900 + len(other)


def test_map_coordinates_keep_their_shape_and_real_size():
    points = box(90) * 2.5
    for normalisation in ("centre", "none"):
        inputs = prepare(points + UTM, Preprocessing(90, normalisation)).inputs
        assert_allclose(np.sort(inputs, 0), np.sort(points - points.mean(0), 0), atol=1e-5)
    near = prepare(points + 100, Preprocessing(90, "none")).inputs
    assert_array_equal(np.sort(near, 0), np.sort(points + 100, 0).astype(np.float32))


def test_channels_are_scaled_alike_from_any_source_and_one_bright_point_rescales_no_other():
    model, points = model_of(CAREFUL), box(200)
    bright = painted(points)
    bright[0, 3:] = 60_000
    as_file = Cloud(points, colors=np.full((200, 3), 51, np.uint8), intensity=np.full(200, 16, np.uint16))
    for cloud in (painted(points), painted(points, 0.2), painted(points, 51 * 257), bright, as_file):
        assert_allclose(np.median(model.predict(cloud).inputs[:, 3:], 0), [0.2, 0.2, 0.2, 0.25], rtol=1e-6)


def test_too_few_distinct_points_or_too_little_confidence_is_unknown():
    assert [model_of(CLASSIFIER).predict(np.tile(box(count), (9, 1))).unknown for count in (11, 12)] == [True, False]
    found = [model_of(CAREFUL).predict(painted(box(60, seed) * seed / 30, seed * 6)) for seed in range(1, 40)]
    for one in found:
        assert one.confidence == pytest.approx(softmax(one.logits / 2).max(), rel=1e-5)
        assert (one.unknown, one.index) == (one.confidence < 0.7, one.logits.argmax())
    assert {one.unknown for one in found} == {True, False}


def test_arrays_of_any_type_and_layout_give_one_answer():
    model, points = model_of(CLASSIFIER), np.round(box(300) * 40)
    frozen = points.copy()
    frozen.flags.writeable = False
    layouts = [points.astype(kind) for kind in ("i1", "i8", "f2", ">f4")]
    for array in (*layouts, np.asfortranarray(points), points[::-1], painted(points), frozen, points.tolist()):
        assert_array_equal(model.predict(array).inputs, model.predict(points).inputs)
    with pytest.raises(PoemError, match="unknown up axis"):
        model.predict(points, up="north")
