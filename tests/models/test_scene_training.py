"""Training poemnet-scene from labelled scans: classes, places, crops, and whole runs."""

from pathlib import PurePath

import numpy as np
import pytest
import torch

import poem_models
from poem_cli.main import main
from poem_models import checkpoint
from poem_models.data import scene_store
from poem_models.data.class_rules import Classes, parse
from poem_models.recipe import Recipe
from poem_models.training import train, trainer
from poem_models.training.scenes import SceneCourse
from poem_runtime.errors import PoemError
from scene_files import CORNER, las_file, town

CPU = torch.device("cpu")
QUICK = {"epochs": 2, "epoch_clouds": 48, "batch": 2, "points": 3000, "calibration": 8, "progress": False}
SMALL = {"cell": 1.0, "widths": [32, 32], "columns": [8]}


def course_of(*paths, options=None, settings=None, **reading):
    def recipe_with(usual):
        return Recipe(**{**usual, "balance": 0.5, "mirror": True, **(settings or {})})

    return SceneCourse(paths, recipe_with, options or {}, None, False, **reading)


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """Three places. In the north, half of the roofs are called 9."""
    root = tmp_path_factory.mktemp("survey")
    for seed, name in enumerate(["south/a", "south/b", "north/c"]):
        points, codes = town(6000, 40.0, seed)
        codes[(codes == 6) & (points[:, 0] - CORNER[0] < 15) & ("north" in name)] = 9
        codes[:20] = 0
        las_file(root / f"{name}_tile.las", points, codes)
    return root


def sweep(seed):
    """Dense near the sensor. Far to the left is a building (50), and the rest is road (40) or lane marks (60)."""
    rng = np.random.default_rng(seed)
    bearings, ranges = rng.uniform(0, 2 * np.pi, 4000), 2 * 40 ** rng.random(4000)
    points = np.column_stack(
        [ranges * np.cos(bearings), ranges * np.sin(bearings), np.full(4000, -1.7), rng.random(4000)]
    )
    return np.float32(points), np.where(points[:, 1] > 10, 50, rng.choice([40, 60, 0], 4000))


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory):
    root = tmp_path_factory.mktemp("kitti")
    for seed, sequence in enumerate(["00", "01", "02", "08"]):
        for folder, suffix, values in zip(("velodyne", "labels"), ("bin", "label"), sweep(seed), strict=True):
            (root / "sequences" / sequence / folder).mkdir(parents=True)
            values.astype("<f4" if suffix == "bin" else "<u4").tofile(
                root / f"sequences/{sequence}/{folder}/0.{suffix}"
            )
    return root


def test_rules_name_merge_and_ignore_codes():
    named = ["2=ground", "5, 3-4 = tall plants", "1=other", "delft:1=other|tall plants", "delft:26=other"]
    classes = Classes([parse(text, naming=True) for text in named], [parse("a/b:2", naming=False)])
    assert (classes.labels, classes.codes) == (("ground", "tall plants", "other"), (2, 5, 1))
    assert classes.aliases == ((3, 1), (4, 1))
    assert classes.meanings(PurePath("/a/b/x.laz")) == {3: (1,), 4: (1,), 5: (1,), 1: (2,)}
    assert classes.meanings(PurePath("/delft/x.laz")) == classes.meanings() | {1: (2, 1), 26: (2,)}
    assert classes.meanings(PurePath("/delft2/x.laz")) == classes.meanings()


@pytest.mark.parametrize(
    ("reading", "message"),
    [
        ({"classes": ["ground=2"]}, "write CODES=NAME"),
        ({"classes": ["6-2=x"]}, "must rise"),
        ({"classes": ["2=a", "2=b"]}, "given to two classes"),
        ({"classes": ["2=a", "6=a|b"]}, "'b' has no code of its own"),
        ({"classes": ["2=a", "6=b", "7=c"]}, "'c' has no point to train on"),
        ({"classes": ["2=a"]}, "needs 2 to 255 classes"),
        ({"ignore": ["2=a"]}, "write CODES"),
        ({"ignore": ["east:2"]}, "no training scan lies there"),
        ({"validate": ["east"]}, "no place, folder or file 'east'"),
        ({"channels": ["colors"]}, "has no colors"),
        ({"normalisation": "centre"}, "keeps its real size"),
    ],
)
def test_bad_rules_are_named(survey, reading, message):
    with pytest.raises(PoemError, match=message):
        course_of(survey, **reading)


def test_what_does_not_suit_a_scene_is_refused(survey, sweeps):
    with pytest.raises(PoemError, match="outliers is for objects"):
        course_of(survey, settings={"outliers": 0.1})
    with pytest.raises(PoemError, match="only labelled scans take several folders"):
        train("poemnet", [survey, sweeps])
    with pytest.raises(PoemError, match="these scans are in a sensor's frame, and the starting model takes map"):
        train("poemnet-scene", sweeps, start_from="poemnet-aerial")


def test_a_map_gets_its_cell_its_classes_and_a_place_held_out(survey):
    course = course_of(survey)
    assert (course.options["sensor"], course.options["cell"]) == (False, 2)
    assert (course.classes.labels, course.classes.codes) == (("ground", "building", "water"), (2, 6, 9))
    assert course.targets.counts.sum() == 3 * 5980
    # The only place with water is never held out.
    (scan,) = np.unique(course.store.pieces["scan"][course.held_out])
    assert "south" in course.store.scans[scan].name
    assert course.store.pieces["points"][course.held_out].sum() == 6000
    assert course_of(survey / "north", survey / "south", ignore=["north:9"]).classes.codes == (2, 6)


def test_a_lone_file_holds_out_a_strip_that_no_crop_sees(tmp_path):
    points, codes = town(20000, 160.0)
    marks = np.where(points[:, 0] - CORNER[0] > 150, 1000, 1)
    course = course_of(
        las_file(tmp_path / "a.las", points, codes, intensity=marks), options=SMALL, channels=["intensity"]
    )
    crops, rng = course.batches(None, CPU, held_out=False), np.random.default_rng(0)
    drawn = crops.draw(crops.order(rng)[:40], 10**6, rng, augment=True, views=True).points
    scored = torch.cat([batch.points[0] for batch in course.batches(None, CPU, held_out=True).windows(9)])
    assert drawn[..., 3].max() < 0.01 and (scored[:, 3] > 0.5).sum() == (marks > 1).sum()


def test_crops_keep_each_point_with_its_label_and_favour_rare_classes(tmp_path):
    points, codes = town(20000)
    path, shares = las_file(tmp_path / "a.las", points, codes, intensity=codes * 10), []
    for balance in (0, 1):
        course = course_of(
            path, options=SMALL, settings={"balance": balance, "validation": False}, channels=["intensity"]
        )
        crops, rng = course.batches(None, CPU, held_out=False), np.random.default_rng(0)
        batch = crops.draw(crops.order(rng)[:16], 4000, rng, augment=True, views=True)
        seen = batch.points[0, : batch.target.shape[1], 3]
        assert ((seen > 0.55) == batch.target[0])[seen > 0].all()
        shares.append(batch.target.float().mean())
    assert shares[0] < 0.3 < 0.42 < shares[1]


def test_sweeps_fill_the_circle_and_are_read_again_when_they_are_many(sweeps, monkeypatch):
    batches = []
    for limit in (1 << 30, 0):
        monkeypatch.setattr(scene_store, "_COPIED_BYTES", limit)
        course = course_of(sweeps, settings={"mirror": False, "sparse": 0, "labelled_points": 0}, validate=["01"])
        crops, rng = course.batches(None, CPU, held_out=False), np.random.default_rng(0)
        batches.append(crops.draw(crops.order(rng)[:6], 10**6, rng, augment=False, views=True))
    assert course.options["sensor"] and course.options["gauged"] == 3 and len(course.store.scans) == 3
    assert (course.classes.labels, course.classes.aliases) == (("road", "building"), ((60, 0),))
    torch.testing.assert_close(batches[0].points, batches[1].points, rtol=0, atol=0)
    (x, y), target = batches[0].points[0, :, :2].T, batches[0].target[0]
    assert torch.histc(torch.atan2(y, x), 12).min() > 200
    # Without a mirror or a turn, left stays left, but for a few degrees.
    assert (y[: len(target)][target == 1] > 5).all()


def test_a_label_that_allows_two_classes_takes_the_likelier(survey):
    course = course_of(survey, classes=["2=ground", "6=roof", "9=roof|ground"], validate=["north"])
    batch = next(course.batches(None, CPU, held_out=True).windows(1))
    undecided, logits = batch.target == 2, torch.tensor([0.0, 1.0]).expand(1, batch.target.shape[1], 2)
    assert undecided.any() and torch.equal(batch.target_for(logits), batch.target.clamp(max=1))


def test_a_run_learns_resumes_exactly_and_fine_tunes(survey, tmp_path, monkeypatch):
    reading = {"classes": ["2=ground", "6,9=building"], "validate": ["north"]}
    given = {"options": SMALL, "reading": reading, **QUICK}
    whole = train("poemnet-scene", survey, tmp_path / "whole.st", **given)
    assert checkpoint.read(tmp_path / "whole.st").training["history"][-1]["val_iou_building"] > 0.9
    scene = whole.description.scene
    assert (scene.codes, scene.aliases, scene.frame, scene.grid, scene.reach) == ((2, 6), ((9, 1),), "map", 8, 16)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        first_epoch = trainer._epoch
        patch.setattr(trainer, "_epoch", lambda run, n, *rest: first_epoch(run, n, *rest) if not n else _interrupt())
        train("poemnet-scene", survey, tmp_path / "cut.st", **given)
    with pytest.raises(PoemError, match="other places held out"):
        other = given | {"reading": reading | {"validate": ["a"]}}
        train("poemnet-scene", survey, tmp_path / "cut.st", resume=True, **other)
    resumed = train("poemnet-scene", survey, tmp_path / "cut.st", resume=True, **given)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)

    folders = ["--data", str(survey / "north"), "--data", str(survey / "south"), "--from", str(tmp_path / "whole.st")]
    brief = ["--epochs", "1", "--epoch-clouds", "4", "--calibration", "4", "--learning-rate", "0", "--quiet"]
    assert not main(["train", "poemnet-scene", *folders, *brief, "--ignore", "0", "-o", str(tmp_path / "tuned.st")])
    tuned = poem_models.load(tmp_path / "tuned.st")
    assert tuned.description.scene.codes == (2, 6, 9) and tuned.spec.options == whole.spec.options
    assert torch.equal(tuned.levels[1].around.linear.weight, whole.levels[1].around.linear.weight)


def _interrupt():
    raise KeyboardInterrupt


def test_a_float_network_trains_on_s3dis_rooms(shared):
    net = train("poemnet-scene", shared / "cases/s3dis", binary=False, **QUICK | {"epochs": 1, "epoch_clouds": 4})
    assert net.description.labels == ("ceiling", "floor", "chair")
    assert net.description.preprocessing.channels == ("colors",) and not net.spec.binary
