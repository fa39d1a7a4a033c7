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
from poem_runtime.preparation.pipeline import prepare
from poem_runtime.preparation.preprocess import normalise
from poem_runtime.preparation.tables import surface_of
from tiny_models import CLASSES, CLASSIFIER, SEGMENTER, compiled, onnx_model


def scan(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 3)) * [3, 2, 1] + 0.5


@pytest.fixture(scope="module")
def classifier():
    return load(compiled())


@pytest.fixture(scope="module")
def segmenter():
    return load(compiled(SEGMENTER))


def test_predict_is_the_network_on_the_normalised_cloud(classifier):
    points = np.random.default_rng(0).uniform(-3, 5, (96, 3))
    centred = points - points.mean(0)
    result = classifier.predict(points)
    expected = centred / np.linalg.norm(centred, axis=1).max()
    np.testing.assert_allclose(sorted(result.inputs.tolist()), sorted(expected.tolist()), atol=1e-7)
    np.testing.assert_array_equal(result.logits, classifier(result.inputs))
    assert result.label == CLASSES[result.logits.argmax()] == CLASSES[result.index]


def test_a_y_up_copy_gives_the_same_input(classifier):
    points = scan(5000)
    x, y, z = points.T
    copy = np.stack([x, z, -y], 1)
    np.testing.assert_array_equal(classifier.predict(copy, up="y").inputs, classifier.predict(points).inputs)


def test_missing_returns_are_dropped_and_counted(classifier):
    points = scan(500)
    holed = np.insert(np.insert(points, [3] * 20, 0, 0), [0, 99], [np.nan, 1, np.inf], 0)
    result = classifier.predict(holed)
    assert result.dropped == 22
    np.testing.assert_array_equal(result.inputs, classifier.predict(points).inputs)


def test_one_point_at_the_origin_is_missing_only_in_a_grid_or_far_from_the_rest(classifier):
    near, far = (np.vstack([np.zeros(3), scan(500) + offset]) for offset in (0, 1e5))
    clouds = Cloud(near), Cloud(far), Cloud(near, organised=True)
    assert [classifier.predict(cloud).dropped for cloud in clouds] == [0, 1, 1]


def test_meshes_are_sampled_by_area():
    corners = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 5], [3, 0, 5], [0, 3, 5]], float)
    mesh = Cloud(corners, faces=np.array([[0, 1, 2], [3, 4, 5], [0, 0, 3]]))
    sample = surface_of(mesh, 20_000)
    on_large = sample.points[:, 2] > 4
    assert on_large.mean() == pytest.approx(0.9, abs=0.01)
    np.testing.assert_allclose(sample.points[on_large].mean(0), [1, 1, 5], atol=0.02)
    assert (sample.normals == [0, 0, 1]).all()
    np.testing.assert_array_equal(surface_of(mesh, 20_000).points, sample.points)


@pytest.mark.parametrize("count", [1, 40, 96, 97, 30_000])
def test_every_point_gets_its_nearest_samples_label_within_the_category(segmenter, count):
    points = scan(count)
    result = segmenter.predict(np.vstack([points, [np.nan] * 3]), category="lamp")
    nearest = cKDTree(points[prepare(points, SEGMENTER.preprocessing).rows]).query(points)[1]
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
    as_array = model.predict(np.hstack([points, colors / 255, normals]), up="y").inputs
    np.testing.assert_allclose(np.sort(as_array, 0), np.sort(inputs, 0), atol=1e-7)
    with pytest.raises(PoemError, match="needs normals"):
        model.predict(Cloud(points, colors=colors))


def test_a_graph_without_a_description_gets_the_default_preprocessing_in_its_own_layout():
    model, points = load(poem_compile.compile(onnx_model(None, channels_first_points=32))), scan(32)
    result = model.predict(points)
    np.testing.assert_array_equal(result.logits, model(result.inputs.T))
    assert np.linalg.norm(result.inputs, axis=1).max() == pytest.approx(1)
    assert result.label == str(result.index)
    assert model.predict(scan(500)).inputs.shape == (32, 3)


def test_a_category_beyond_the_graphs_own_table_is_refused():
    graph = onnx_model(SEGMENTER)
    del graph.metadata_props[:]
    model = load(poem_compile.compile(graph))
    assert model.predict(scan(50), 1).labels.shape == (50,)
    for call in (model, model.predict):
        with pytest.raises(PoemError, match="from 0 to 1, not to 2"):
            call(scan(50), 2)


def test_the_moment_frame_undoes_a_rotation():
    points = np.random.default_rng(0).exponential(size=(256, 3)) * [3, 2, 1]
    turned = points @ rotations.random_rotations(1, "so3", np.random.default_rng(1))[0]
    steps = Preprocessing(256, frame="moment")
    np.testing.assert_allclose(*(np.sort(prepare(cloud, steps).inputs, 0) for cloud in (turned, points)), atol=0.1)


@pytest.mark.parametrize(
    "points, cause",
    [(np.empty((0, 3)), "empty"), (np.ones((5, 2)), "shape"), (np.full((5, 3), np.nan), "missing"), ("a.ply", "shape")],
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
