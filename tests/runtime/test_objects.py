import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from poem_runtime import PoemError, load
from poem_runtime.preparation.rules import LEAST_OBJECT_POINTS, OBJECT_CELL
from scene_files import CORNER, by_intensity
from tiny_models import compiled

COUNTABLE = (2, 3)


def table_of(points, labels):
    return np.c_[points, np.broadcast_to(labels, len(points)) * 64, np.ones((len(points), 2))]


def corner_of_a_car(centre, heading, random):
    """Its back and one side, as a scanner sees them."""
    faces = random.uniform(-0.5, 0.5, (600, 3))
    faces[:400, 1], faces[400:, 0] = -0.5, -0.5
    cosine, sine = np.cos(heading), np.sin(heading)
    return faces * [4.4, 1.8, 1.5] @ [[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]] + centre


@pytest.mark.parametrize("frame", ["sensor", "map", "blocks"])
def test_boxes_follow_the_faces_that_were_seen(frame):
    random, origin = np.random.default_rng(0), CORNER * (frame != "sensor")
    cars = [(origin + np.array([10.0 * at, -5, 1]), heading) for at, heading in enumerate((0, 0.5, -0.9, 1.4, -1.5))]
    ground = table_of(origin + random.uniform(-50, 50, (500, 3)) * [1, 1, 0] + [0, 70, 0], 0)
    table = np.concatenate([ground, [[np.nan] * 6], *(table_of(corner_of_a_car(*car, random), 2) for car in cars)])
    found = load(by_intensity(frame, countable=COUNTABLE)).predict(table, objects=True)
    assert_array_equal(found.members, np.repeat([-1, 0, 1, 2, 3, 4], [501, *[600] * 5]))
    for one, (centre, heading) in zip(found.objects, cars, strict=True):
        assert (one.label, one.points) == ("car", 600)
        assert one.heading == pytest.approx(heading, abs=0.03)
        assert_allclose([*one.centre, *one.size], [*centre, 4.4, 1.8, 1.5], rtol=0, atol=0.12)
        assert one.confidence == pytest.approx(1 / np.exp(-((np.arange(6) - 2) ** 2) / 2).sum(), rel=1e-4)


def test_objects_are_the_connected_squares_of_each_label():
    random = np.random.default_rng(1)
    points, labels = random.uniform(-12, 12, (9000, 3)), random.integers(1, 4, 9000)
    found = load(by_intensity("sensor", countable=COUNTABLE)).predict(table_of(points, labels), objects=True)
    squares = tuple(np.floor(np.rint(points[:, :2].T * 1024) / 1024 / OBJECT_CELL).astype(int) + 50)
    expected = set()
    for label in COUNTABLE:
        held = np.zeros((100, 100), bool)
        held[tuple(axis[labels == label] for axis in squares)] = True
        parts = np.where(labels == label, ndimage.label(held, np.ones((3, 3)))[0][squares], 0)
        groups = (np.flatnonzero(parts == part) for part in range(1, parts.max() + 1))
        expected |= {tuple(group) for group in groups if len(group) >= LEAST_OBJECT_POINTS}
    assert len(expected) > 20
    assert {tuple(np.flatnonzero(found.members == at)) for at in range(len(found.objects))} == expected


def test_a_classifier_names_each_object():
    random, classifier = np.random.default_rng(2), load(compiled())
    cars = [corner_of_a_car([0, 9 * at, 0], at, random) for at in range(3)]
    model = load(by_intensity("sensor", countable=COUNTABLE))
    found = model.predict(table_of(np.concatenate(cars), 2), objects=classifier).objects
    expected = map(classifier.predict, cars)
    assert [(o.label, o.confidence, o.scene_label) for o in found] == [(e.label, e.confidence, "car") for e in expected]
    assert model.predict(table_of(cars[0], 0), objects=classifier).objects == []


def test_objects_need_countable_classes():
    for artifact in (compiled(), by_intensity("sensor")):
        with pytest.raises(PoemError, match="countable classes"):
            load(artifact).predict(np.ones((9, 6)), objects=True)
