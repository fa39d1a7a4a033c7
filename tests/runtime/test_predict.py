from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import cKDTree

import poem_compile
from poem_runtime import PoemError, load, metrics
from poem_runtime.clouds import Cloud
from poem_runtime.execution.nearest import nearest_sample
from poem_runtime.format.description import UP_AXES, Description, Preprocessing
from poem_runtime.preparation import rotations
from poem_runtime.preparation.preprocess import normalise, prepare, resample_indices
from poem_runtime.preparation.sampling import draw, real_returns
from tiny_models import CLASSES, CLASSIFIER, SEGMENTER, compiled, onnx_model


def scan(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 3)) * [3, 2, 1] + 0.5


@pytest.fixture(scope="module")
def classifier():
    return load(compiled())


@pytest.fixture(scope="module")
def segmenter():
    return load(compiled(SEGMENTER))


def test_the_resampling_rule_is_pinned():
    """Trained models and poem-run depend on these exact indices."""
    assert resample_indices(5, 5).tolist() == [0, 1, 2, 3, 4]
    assert resample_indices(5, 8).tolist() == [0, 3, 1, 4, 2, 0, 3, 1]
    assert resample_indices(1000, 5).tolist() == [164, 621, 326, 977, 546]
    assert resample_indices(1, 3).tolist() == [0, 0, 0]


@pytest.mark.parametrize("available", [2, 1000, 1025, 2048, 200_000_000])
def test_resampling_uses_as_many_distinct_points_as_it_can(available):
    chosen = resample_indices(available, 1024)
    assert len(set(chosen.tolist())) == min(available, 1024)
    assert 0 <= chosen.min() <= chosen.max() < available


@pytest.mark.parametrize("columns", [1024, 2048])
def test_resampling_an_organised_scan_reaches_every_beam(columns):
    counts = np.bincount(resample_indices(64 * columns, 1024) % 64, minlength=64)
    assert 4 <= counts.min() <= counts.max() <= 32


def test_predict_is_the_network_on_the_normalised_cloud(classifier):
    points = scan(96)
    centred = points - points.mean(0)
    result = classifier.predict(points)
    np.testing.assert_allclose(result.inputs, centred / np.linalg.norm(centred, axis=1).max(), atol=1e-7)
    np.testing.assert_array_equal(result.logits, classifier(result.inputs))
    assert result.label == CLASSES[result.logits.argmax()] == CLASSES[result.index]


def test_a_georeferenced_y_up_copy_in_other_units_gives_the_same_input(classifier):
    points = scan(5000)
    x, y, z = points.T
    copy = np.stack([x, z, -y], 1) * 0.3048 + [665_000, 240, 5_648_000]
    np.testing.assert_allclose(classifier.predict(copy, up="y").inputs, classifier.predict(points).inputs, atol=1e-6)


def test_missing_returns_are_dropped_and_counted(classifier):
    points = scan(500)
    holed = np.insert(np.insert(points, [3] * 20, 0, 0), [0, 99], [np.nan, 1, np.inf], 0)
    result = classifier.predict(holed)
    assert result.dropped == 22
    np.testing.assert_array_equal(result.inputs, classifier.predict(points).inputs)


def test_one_point_at_the_origin_is_missing_only_in_a_grid_or_far_from_the_rest():
    near, far = (np.vstack([np.zeros(3), scan(500) + offset]) for offset in (0, 1e5))
    assert real_returns(Cloud(near)) is None
    assert (~real_returns(Cloud(far))).sum() == (~real_returns(Cloud(near, organised=True))).sum() == 1


def test_meshes_are_sampled_by_area():
    corners = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 5], [3, 0, 5], [0, 3, 5]], float)
    mesh = Cloud(corners, faces=np.array([[0, 1, 2], [3, 4, 5], [0, 0, 3]]))
    sample, _ = draw(mesh, 20_000, None)
    on_large = sample.points[:, 2] > 4
    assert on_large.mean() == pytest.approx(0.9, abs=0.01)
    np.testing.assert_allclose(sample.points[on_large].mean(0), [1, 1, 5], atol=0.02)
    assert (sample.normals == [0, 0, 1]).all()
    np.testing.assert_array_equal(draw(mesh, 20_000, None)[0].points, sample.points)


@pytest.mark.parametrize("count", [1, 40, 96, 97, 30_000])
def test_every_point_gets_its_nearest_samples_label_within_the_category(segmenter, count):
    points = scan(count)
    result = segmenter.predict(np.vstack([points, [np.nan] * 3]), category="lamp")
    nearest = cKDTree(points[resample_indices(count, 96)]).query(points)[1]
    assert result.labels.tolist() == [*(2 + result.logits[:, 2:].argmax(1))[nearest], -1]


def test_nearest_sample_is_exact_with_strays_and_map_coordinates():
    points = scan(60_000) + 5e6
    points[::1000] *= 1.001
    samples = points[1:513]
    np.testing.assert_array_equal(nearest_sample(points, samples), cKDTree(samples).query(points)[1])
    assert not nearest_sample(points, np.zeros((4, 3))).any()


def test_channels_come_from_the_cloud_or_from_an_arrays_columns():
    model = load(compiled(replace(CLASSIFIER, preprocessing=Preprocessing(96, channels=("colors", "normals")))))
    points, colors, normals = scan(96), np.full((96, 3), 51, np.uint8), np.tile(np.float32([0, 1, 0]), (96, 1))
    inputs = model.predict(Cloud(points, normals, colors), up="y").inputs
    np.testing.assert_allclose(inputs[:, 3:], [[0.2, 0.2, 0.2, 0, 0, 1]] * 96)
    np.testing.assert_array_equal(model.predict(np.hstack([points, colors / 255, normals]), up="y").inputs, inputs)
    with pytest.raises(PoemError, match="needs normals"):
        model.predict(Cloud(points, colors=colors))


def test_a_graph_without_a_description_gets_unchanged_coordinates_in_its_own_layout():
    model, points = load(poem_compile.compile(onnx_model(None, channels_first_points=32))), scan(32)
    result = model.predict(points)
    np.testing.assert_array_equal(result.logits, model(points.T))
    assert result.label == str(result.index)
    assert model.predict(scan(500)).inputs.shape == (32, 3)


def test_the_moment_frame_undoes_a_rotation():
    points = np.random.default_rng(0).exponential(size=(256, 3)) * [3, 2, 1]
    turned = points @ rotations.random_rotations(1, "so3", np.random.default_rng(1))[0]
    steps = Preprocessing(256, frame="moment")
    np.testing.assert_allclose(prepare(turned, steps), prepare(points, steps), atol=0.1)


@pytest.mark.parametrize(
    "points, cause",
    [(np.empty((0, 3)), "empty"), (np.ones((5, 2)), "shape"), (np.full((5, 3), np.nan), "finite"), ("a.ply", "shape")],
)
def test_predict_refuses_what_is_not_a_cloud(classifier, points, cause):
    with pytest.raises(PoemError, match=cause):
        classifier.predict(points)


def test_identical_points_normalise_to_zero():
    assert not normalise(np.full((96, 3), 0.1)).any()


def test_upright_turns_are_rotations_that_carry_one_axis_to_the_other():
    directions = dict(zip(UP_AXES, np.vstack([np.eye(3), -np.eye(3)]), strict=True))
    for source in UP_AXES:
        for target in UP_AXES:
            matrix = rotations.upright(source, target)
            assert (directions[source] @ matrix == directions[target]).all()
            assert np.linalg.det(matrix) == 1


def test_random_rotations_are_uniform_and_z_keeps_the_upright_axis():
    anywhere = rotations.random_rotations(4000, "so3", np.random.default_rng(0))
    np.testing.assert_allclose(anywhere @ anywhere.transpose(0, 2, 1) - np.eye(3), 0, atol=1e-12)
    np.testing.assert_allclose(anywhere.mean(0), 0, atol=0.04)
    about_y = rotations.random_rotations(4000, "z", np.random.default_rng(0), up="y")
    np.testing.assert_allclose(about_y.mean(0), np.diag([0, 1, 0]), atol=0.04)


def test_scores_by_hand():
    truth = np.array([[0, 0, 1, 1], [2, 2, 2, 2], [2, 2, 3, 3]])
    predicted = np.array([[0, 1, 1, 1], [2, 2, 2, 2], [2, 2, 2, 2]])
    shapes = [(1 / 2 + 2 / 3) / 2, 1, (2 / 4 + 0) / 2]
    instance, by_class = metrics.part_miou(predicted, truth, np.array([0, 1, 1]), (0, 2, 4))
    assert (instance, by_class) == pytest.approx((np.mean(shapes), (shapes[0] + np.mean(shapes[1:])) / 2))
    assert metrics.scene_miou(predicted, truth)[1] == pytest.approx((1 / 2 + 2 / 3 + 6 / 8 + 0) / 4)
    assert metrics.class_accuracy(np.array([0, 0, 0, 0]), np.array([0, 0, 0, 1])) == 0.5


def test_descriptions_survive_json_and_refuse_nonsense():
    assert Description.from_json(SEGMENTER.to_json()) == SEGMENTER
    for change in ({"task": "detect"}, {"part_offsets": [0]}, {"preprocessing": {}}, {"labels": 3}):
        with pytest.raises(PoemError, match="malformed"):
            Description.from_json(SEGMENTER.to_json() | change)
