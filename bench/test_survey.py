"""Surveys: LAS in to LAS out with poemnet-aerial, its ground beside the cloth filter's, and a sweep's objects."""

import os
from pathlib import Path

import laspy
import numpy as np
import pytest

import poem_runtime
from speed import artifacts, surveys
from speed.timing import OURS, Contender, Rival

GROUND, SCORED = 2, range(1, 7)  # neither side tells water from ground
# The tile that is laid side by side, whether the points are shuffled, and the share of --survey-points.
SURVEYS = {
    "town": ("delft/delft_1.laz", False, 1),
    "town, shuffled": ("delft/delft_1.laz", True, 0.1),
    "countryside": ("aerial/train/0726_6765_bridge.laz", False, 0.1),
}
KITTI_CARS = (10, 252)
LEAST_CAR_POINTS = 50  # as in SemanticKITTI's panoptic benchmark


@pytest.fixture(scope="module")
def scenes():
    if "POEM_DATA" not in os.environ:
        pytest.skip("set POEM_DATA to the folder that holds scenes/")
    return Path(os.environ["POEM_DATA"], "scenes")


def shipped(name):
    return artifacts.compiled(artifacts.source(name, artifacts.CHECKPOINTS.get(name, name)))


@pytest.mark.parametrize("survey", SURVEYS)
def test_las_in_to_las_out(survey, scenes, result, tmp_path, benchmark, pytestconfig):
    """Each size runs once, in a process of its own. The time is the CPU's, the kernel's share included."""
    tile, shuffled, share = SURVEYS[survey]
    most = int(share * pytestconfig.getoption("survey_points"))
    artifact, source, target = shipped("poemnet-aerial"), tmp_path / "in.las", tmp_path / "out.las"
    runs = []

    def label(points):
        surveys.mosaic(scenes / tile, source, points, shuffled)
        runs.append(surveys.labelled_alone(artifact, source, target))
        with laspy.open(source) as given, laspy.open(target) as labelled:
            assert labelled.header.point_count == given.header.point_count
            runs[-1]["points"] = labelled.header.point_count
        source.unlink(), target.unlink()

    benchmark.pedantic(lambda: [label(points) for points in (most // 10, most)], rounds=1)
    small, large = runs
    result.milliseconds |= {f"{run['points']:,} points": 1e3 * run["cpu"] for run in runs}
    result.about |= {"wall_seconds": round(large["wall"], 1)}
    result.at_least(5, "million points a second", large["points"] / large["cpu"] / 1e6)
    result.at_most(1000, "peak memory, MB", large["bytes"] / 1e6)
    growth = large["cpu"] / small["cpu"] * 10 * small["points"] / large["points"]
    result.at_most(12, "time for ten times the points", growth)
    result.conclude()


@pytest.mark.parametrize("tile", ["0689_6736_a", "0689_6736_b", "0931_6450_houses"])
def test_ground_beside_the_cloth_filter(tile, scenes, timed):
    pytest.importorskip("CSF")
    model, cloud = (
        poem_runtime.load(shipped("poemnet-aerial")),
        poem_runtime.read_cloud(scenes / f"aerial/test/{tile}.laz"),
    )
    ground = model.description.scene.codes.index(GROUND)
    contenders = {
        OURS: Contender(lambda cloud: model.predict(cloud).labels == ground, [cloud]),
        "cloth filter": Rival(lambda cloud: surveys.cloth_ground(cloud.points), [cloud]),
    }
    scored, truth = np.isin(cloud.classes, SCORED), cloud.classes == GROUND
    answers = [each.first_answer() for each in contenders.values()]
    ours, theirs = (100 * (found & truth).sum() / ((found | truth) & scored).sum() for found in answers)
    assert min(ours, theirs) > 50  # both find ground at all
    result = timed(contenders, 0.3, points=len(cloud))
    result.at_least(round(theirs, 1), "ground IoU, against the cloth filter's", ours)
    result.conclude()


def test_objects_of_a_sweep(scenes, timed):
    """Sequence 00 is one of the model's training places. A match shares over half of the two objects' points."""
    folder, model = scenes / "native/semantickitti/sequences/00", poem_runtime.load(shipped("poemnet-driving"))
    sweep = np.fromfile(folder / "velodyne/000000.bin", "<f4").reshape(-1, 4)
    words = np.fromfile(folder / "labels/000000.label", "<u4")
    contenders = {
        "labels": Contender(model.predict, [sweep]),
        "labels and objects": Contender(lambda sweep: model.predict(sweep, objects=True), [sweep]),
    }
    found = contenders["labels and objects"].first_answer()
    true_cars = [words == word for word in np.unique(words[np.isin(words & 0xFFFF, KITTI_CARS)]) if word >> 16]
    our_cars = [found.members == at for at, one in enumerate(found.objects) if one.label == "car"]
    matches = np.array([[2 * (ours & true).sum() > (ours | true).sum() for true in true_cars] for ours in our_cars])
    ours_count, true_count = ([car.sum() >= LEAST_CAR_POINTS for car in cars] for cars in (our_cars, true_cars))
    assert matches.any()
    scores = {"precision": matches.any(1)[ours_count], "recall": matches.any(0)[true_count]}
    result = timed(contenders, **{f"car {name}": f"{hits.sum()} of {len(hits)}" for name, hits in scores.items()})
    result.at_most(2, "added ms", result.milliseconds["labels and objects"] - result.milliseconds["labels"])
    result.conclude()
