"""The generated pipeline against its NumPy meaning, and both against what a user expects of a scan."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from poem_runtime import PoemError, load
from poem_runtime.format.description import UP_AXES, Calibration, Preprocessing
from poem_runtime.preparation.pipeline import prepare
from tiny_models import CLASSIFIER, SEGMENTER, compiled

UTM = np.array([500_000, 5_400_000, 300])
CAREFUL = replace(
    CLASSIFIER,
    preprocessing=Preprocessing(1024, "centre", "y", ("colors", "intensity"), scales=(255, 64), least_points=50),
    calibration=Calibration(2.0, 0.4),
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
