"""`poem run` with a scene model: what it writes, and surveys of many files."""

import csv
import json
import os
import struct
from dataclasses import replace

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from poem_cli.main import main
from poem_cli.samples import sample_clouds
from poem_models.evaluation import Runnable, evaluate
from poem_runtime import label_files, load, read_cloud
from poem_runtime.clouds import las
from poem_runtime.execution import scenes
from poem_runtime.results import Failure, Note, Written
from poem_runtime.survey import workers
from poem_runtime.writing.scan import USUAL_COLORS
from scene_files import CORNER, by_intensity, las_file, linear_model, neighbourly, scene_description, town

CODES = np.array(scene_description().scene.codes)
WKT = b'PROJCS["RGF93 v1 / Lambert-93"]\0\0\0'


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, artifact=None):
        (artifact or by_intensity()).save("scene.poem")
        status = main(["run", "scene.poem", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def tile(path, count=600, seed=0, shift=0, point_format=6, **fields):
    """A file whose intensities say which label each point should get. Returns those labels."""
    points, _ = town(count, seed=seed)
    labels = np.random.default_rng(seed).integers(0, 6, count)
    las_file(path, points + np.array([shift, 0, 0]), 7, point_format, intensity=64 * labels, **fields)
    return labels


@pytest.mark.parametrize(
    ("source", "target", "point_format"),
    [("a.las", "b.las", 1), ("a.laz", "b.laz", 3), ("a.las", "b.laz", 8), ("a.laz", "b.las", 6)],
)
def test_only_the_classes_change(run, tmp_path, monkeypatch, source, target, point_format):
    monkeypatch.setattr(scenes, "MOST_POINTS", 2000)
    monkeypatch.setattr(las, "POINTS_AT_ONCE", 700)
    random, withheld = np.random.default_rng(0), np.arange(5000) % 50 == 49
    flags = {"withheld": withheld, "key_point": random.integers(0, 2, 5000), "gps_time": random.random(5000)}
    labels = tile(tmp_path / source, 5000, point_format=point_format, **flags)
    original = laspy.read(source)
    original.add_extra_dim(laspy.ExtraBytesParams("echo", "f4"))
    original["echo"] = random.random(5000)
    original.vlrs.append(laspy.VLR("someone", 7, "notes", b"\xff\x00kept"))
    if point_format >= 6:
        original.evlrs.extend([laspy.VLR("copc", 1000, "", bytes(32)), laspy.VLR("LASF_Projection", 2112, "", WKT)])
    original.write(source)
    for _ in range(2):  # a result may be replaced
        status, out, _ = run(source, "-o", target)
        assert status == 0 and out.endswith("; 100 missing returns dropped\n")
    found = laspy.read(target)
    assert found.header.are_points_compressed == target.endswith("z")
    assert_array_equal(found.classification, np.where(withheld, 7, CODES[labels]))
    found.classification = original.classification
    assert found.points.array.tobytes() == original.points.array.tobytes()
    assert found.vlrs.get_by_id("someone")[0].record_data == b"\xff\x00kept"
    assert point_format < 6 or [record.string for record in found.evlrs] == [WKT.rstrip(b"\0").decode()]
    before, after = ((tmp_path / name).read_bytes()[:227] for name in (source, target))
    assert (before[:58], before[90:96], before[105:]) == (after[:58], after[90:96], after[105:])
    assert sorted(os.listdir()) == sorted([source, target, "scene.poem"])


def test_las_1_0_has_a_whole_byte_for_its_class(run, tmp_path):
    labels = tile(tmp_path / "a.las", point_format=0)
    content = bytearray((tmp_path / "a.las").read_bytes())
    struct.pack_into("B", content, 25, 0)
    (tmp_path / "a.las").write_bytes(content)
    wide = by_intensity(codes=(2, 6, 1, 3, 9, 64))
    assert run("a.las", "-o", "b.las", artifact=wide)[0] == 0
    assert_array_equal(read_cloud("b.las").classes, np.array([2, 6, 1, 3, 9, 64])[labels])
    tile(tmp_path / "a.las", point_format=3)
    status, _, error = run("a.las", "-o", "c.las", artifact=wide)
    assert status == 1 and "codes up to 31" in error and not os.path.exists("c.las")


def test_other_formats(run, tmp_path):
    labels = tile(tmp_path / "a.laz")
    for name in ("b.ply", "b.label", "b.npy"):
        assert run("a.laz", "-o", name)[0] == 0
    assert run("b.ply", "-o", "c.laz")[0] == 0
    for found in map(read_cloud, ("b.ply", "c.laz")):
        assert_allclose(found.points, read_cloud("a.laz").points, rtol=0, atol=1e-6)
        assert_array_equal([found.classes, found.intensity], [CODES[labels], 64 * labels])
    assert_array_equal([np.fromfile("b.label", "<u4"), np.load("b.npy")], [CODES[labels], labels])
    (record,) = json.loads(run("a.laz", "--json")[1])
    assert record["labels"] == labels.tolist()
    assert record["classes"][1] == {"label": "building", "code": 6, "points": np.count_nonzero(labels == 1)}


def test_scans_and_true_labels_are_never_replaced(run, tmp_path):
    tile(tmp_path / "a.laz"), tile(tmp_path / "mine.laz", seed=1)
    (tmp_path / "true.label").write_bytes(bytes(2400))
    Image.new("RGB", (4, 4)).save("photo.png")
    for name in ("a.laz", "mine.laz", "true.label", "photo.png"):
        before = (tmp_path / name).read_bytes()
        assert run("a.laz", "-o", name)[0] == 1
        assert (tmp_path / name).read_bytes() == before


def test_the_picture_shows_the_highest_points_with_north_up(run, tmp_path):
    points, _ = town(20_000)
    points[:, 2], north_west = 96, (points[:, 0] < CORNER[0] + 30) & (points[:, 1] > CORNER[1] + 30)
    roofs = points[north_west] + [0, 0, 9]
    las_file(tmp_path / "a.las", np.concatenate([roofs, points]), intensity=np.repeat([64, 0], [len(roofs), 20_000]))
    assert run("a.las", "-o", "a.png")[0] == run("a.las", "-o", "a.png")[0] == 0
    picture = np.array(Image.open("a.png"))
    for top, left, name in ((100, 100, "building"), (100, 600, "ground"), (600, 100, "ground")):
        assert tuple(np.median(picture[top : top + 100, left : left + 100], (0, 1))) == USUAL_COLORS[name]


def test_objects(run, tmp_path):
    random = np.random.default_rng(0)
    cars = [np.c_[random.uniform(-1, 1, (300, 3)) * [2, 1, 1] + [10 * at, 5, 0], np.full(300, 128)] for at in (1, 2)]
    np.concatenate([[[np.nan, 0, 0, 0]], *cars]).astype("<f4").tofile("sweep.bin")
    options = {"artifact": by_intensity("sensor", countable=(2, 3))}
    assert "; objects: car 2; 1 missing" in run("sweep.bin", "--objects", "-o", "a.label", **options)[1]
    assert_array_equal(np.fromfile("a.label", "<u4"), np.repeat([0, 1 + (1 << 16), 1 + (2 << 16)], [1, 300, 300]))
    objects = json.loads(run("sweep.bin", "--objects", "--json", "-o", "a.csv", **options)[1])[0]["objects"]
    assert list(objects[1]) == ["label", "centre", "size", "heading", "points", "confidence"]
    assert_allclose(objects[1]["centre"] + objects[1]["size"], [20, 5, 0, 4, 2, 2], atol=0.1)
    with open("a.csv") as table:
        assert [round(float(row["x"])) for row in csv.DictReader(table)] == [10, 20]
    assert run("sweep.bin", "--objects", "-o", "a.png", **options)[0] == 0


def test_adjoining_files_leave_no_seam(tmp_path):
    model = load(by_intensity())
    steps = scene_description().preprocessing
    own = {"forward": neighbourly, "width": 3, "compiled_scene": None}
    model.predictor = replace(model.predictor, description=replace(model.description, preprocessing=steps), **own)
    points, _ = town(6000, 90)
    quarters = (points[:, :2] - CORNER[:2] > [41.3, 50]) @ [1, 2]
    for quarter in range(4):
        las_file(tmp_path / "in" / f"{quarter}.laz", points[quarters == quarter])
    las_file(tmp_path / "in" / "another year.laz", town(50, 90, seed=1)[0])
    expected = model.predict(points).labels
    results = list(label_files(model, tmp_path / "in"))
    list(label_files(model, tmp_path / "in", out=tmp_path / "out"))
    for quarter in range(4):
        assert_array_equal(results[quarter].labels, expected[quarters == quarter])
        assert_array_equal(read_cloud(tmp_path / "out" / f"{quarter}.laz").classes, CODES[results[quarter].labels])
    assert [name for name in os.listdir(tmp_path / "out") if name[0] == "."] == [".poem-survey.jsonl"]


def test_a_survey_carries_on_where_it_stopped(tmp_path):
    names = ["east/1.laz", "east/2.las", "west/1.laz"]
    for at, name in enumerate(names):
        tile(tmp_path / name, seed=at, shift=1000 * at)
    model, out = load(by_intensity()), tmp_path / "labelled"

    def redone(model=model):
        before = {name: (out / name).exists() and (out / name).stat().st_mtime_ns for name in names}
        assert sum(isinstance(result, Written) for result in label_files(model, tmp_path, out=out)) == 3
        return [name for name in names if (out / name).stat().st_mtime_ns != before[name]]

    interrupted = label_files(model, tmp_path, out=out)
    next(interrupted), interrupted.close()
    with (out / ".poem-survey.jsonl").open("a") as journal:
        journal.write('\n{"target": "east/2')
    assert (len(redone()), redone()) == (2, [])
    labels = tile(tmp_path / names[1], seed=9, shift=1000)
    (out / names[2]).unlink()
    assert redone() == names[1:]
    assert_array_equal(read_cloud(out / names[1]).classes, CODES[labels])
    assert redone(load(by_intensity(codes=(2, 6, 1, 3, 9, 64)))) == names


def test_workers_share_a_survey_and_a_bad_file_stops_no_other(run, tmp_path):
    labels = [tile(tmp_path / "in" / f"{at}.laz", seed=at, shift=60 * at) for at in range(4)]
    (tmp_path / "in" / "2.laz").write_bytes((tmp_path / "in" / "2.laz").read_bytes()[:-900])
    status, out, error = run("in", "-o", "out", "--workers", 2, "--json")
    assert status == 1 and error.startswith("poem: in/2.laz: truncated") and error.count("\n") == 1
    assert sorted(record.get("out", "") for record in json.loads(out)) == ["", "out/0.laz", "out/1.laz", "out/3.laz"]
    for at in (0, 1, 3):
        assert_array_equal(read_cloud(f"out/{at}.laz").classes, CODES[labels[at]])


def test_a_cluster_by_its_address_outlives_a_crash(tmp_path):
    import dask
    from distributed import LocalCluster

    labels, model = [tile(tmp_path / "in" / f"{at}.las", seed=at) for at in range(2)], load(by_intensity())
    where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(n_workers=1, threads_per_worker=1, **where) as cluster,
    ):
        with workers.started(model, 1, cluster.scheduler_address) as pool:
            found = dict(pool.run([lambda model: os._exit(1), lambda model: model.manifest.id]))
        assert (str(found[0]), found[1]) == ("it crashed its worker", model.manifest.id)
        results = list(label_files(model, tmp_path / "in", out=tmp_path / "out", cluster=cluster.scheduler_address))
    assert not any(isinstance(result, Failure | Note) for result in results)
    assert_array_equal([read_cloud(tmp_path / "out" / f"{at}.las").classes for at in range(2)], CODES[labels])


def test_eval_scores_every_point_as_run_labels_it(run, tmp_path, capsys):
    answers, truths = [], []
    for at, name in enumerate(("test/a.laz", "test/b.laz", "train/c.laz")):
        random = np.random.default_rng(at)
        answers.append(random.integers(0, 3, 900))
        truths.append(np.where(random.random(900) < 0.6, CODES[answers[-1]], random.choice([2, 6, 5, 64], 900)))
        las_file(tmp_path / name, town(900, seed=at)[0], truths[-1], intensity=64 * answers[-1])
    by_intensity(aliases=((5, 1),)).save("scene.poem")
    assert main(["eval", "scene.poem", "--data", ".", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    truth, answer = np.concatenate(truths[:2]), CODES[np.concatenate(answers[:2])]
    truth, answer = np.where(truth == 5, 6, truth)[truth != 64], answer[truth != 64]
    ious = [
        ((truth == code) & (answer == code)).sum() / ((truth == code) | (answer == code)).sum() for code in CODES[:3]
    ]
    assert [entry["iou"] for entry in scores["classes"]] == [*map(pytest.approx, ious), None, None, None]
    assert (scores["miou"], scores["accuracy"]) == pytest.approx((np.mean(ious), np.mean(truth == answer)))
    assert (scores["count"], scores["scan_points"], scores["ignored"]) == (2, 1800, 1800 - len(truth))
    assert main(["eval", "scene.poem", "--data", "train"]) == 0
    assert "1 scans (all) with 900 points" in capsys.readouterr().out


def test_eval_matches_a_benchmarks_classes_by_name(tmp_path):
    folder = tmp_path / "sequences" / "08"
    for name in ("velodyne", "labels"):
        (folder / name).mkdir(parents=True)
    np.c_[town(4)[0] - CORNER, [128, 128, 64, 64]].astype("<f4").tofile(folder / "velodyne" / "0.bin")
    np.array([10, 252, 50, 1], "<u4").tofile(folder / "labels" / "0.label")
    scores = evaluate(Runnable.of_model(load(by_intensity("sensor", countable=(2, 3)))), tmp_path)
    assert (scores["accuracy"], scores["ignored"]) == (1, 1)


def test_verify_and_bench_take_crops_of_scans(run, tmp_path, capsys):
    tile(tmp_path / "scans" / "a.laz")
    by_intensity().save("scene.poem")
    crops, _ = sample_clouds(by_intensity().manifest, "scans", 3)
    assert crops.shape == (3, 96, 6) and (np.ptp(crops[..., :2], axis=1) < 50).all() and crops[..., 3].max() == 5
    assert main(["bench", "scene.poem", "--data", "scans", "--runs", "1"]) == 0


def geo_keys(**keys):
    entries = [(1, 1, 0, len(keys)), *((int(key[1:]), 0, 1, value) for key, value in keys.items())]
    return laspy.VLR("LASF_Projection", 34735, "", np.array(entries, "<u2").tobytes())


def wkt(text):
    return laspy.VLR("LASF_Projection", 2112, "", text.encode() + b"\0")


US_FOOT, GEOGRAPHIC = 1200 / 3937, 'GEOGCS["NAD83",UNIT["degree",0.0174532925199433]]'
IN_FEET = f'PROJCS["Texas North (ftUS)",{GEOGRAPHIC},UNIT["US survey foot",0.304800609601219]]'


@pytest.mark.parametrize(
    ("record", "units"),
    [
        (wkt(IN_FEET), (US_FOOT,) * 3),
        (wkt(f'COMPD_CS["",{IN_FEET},VERT_CS["NAVD88",UNIT["metre",1]]]'), (US_FOOT, US_FOOT, 1)),
        (
            wkt('PROJCRS["",BASEGEOGCRS[""],AXIS["x",east,LENGTHUNIT["foot",0.3048]],ANGLEUNIT["degree",1]]'),
            (0.3048,) * 3,
        ),
        (wkt(GEOGRAPHIC), (1, 1, 1)),
        (geo_keys(k1024=1, k3076=9002), (0.3048,) * 3),
        (geo_keys(k1024=1, k3072=26915, k4099=9003), (1, 1, US_FOOT)),
    ],
)
def test_a_scan_in_feet_is_labelled_in_metres(tmp_path, record, units):
    scan = laspy.read(las_file(tmp_path / "a.las", town(500)[0]))
    (scan.evlrs if units[0] == US_FOOT else scan.vlrs).append(record)
    scan.write(tmp_path / "a.las")
    model, cloud = load(linear_model(scene_description())), read_cloud(tmp_path / "a.las")
    assert cloud.units == units
    assert_array_equal(next(label_files(model, tmp_path / "a.las")).labels, model.predict(cloud.points * units).labels)


def test_a_scan_in_degrees_is_refused(run, tmp_path):
    scan = laspy.read(las_file(tmp_path / "a.las", (town(500)[0] - CORNER) / [100, 100, 1] + [2, 48, 0]))
    scan.vlrs.append(geo_keys(k1024=2))
    scan.write("a.las")
    assert "degrees, not lengths" in run("a.las", "-o", "b.las")[2]


def test_real_files_keep_all_but_their_classes(shared, run):
    for source in [
        shared / "clouds/warsaw_small.las",
        shared / "clouds/plane.laz",
        *shared.glob("scenes/aerial/test/*a.laz"),
    ]:
        assert run(source, "-o", "b.laz")[0] == 0
        before, after = laspy.read(source), laspy.read("b.laz")
        assert set(np.unique(after.classification)) <= set(CODES)
        after.classification = before.classification
        assert after.points.array.tobytes() == before.points.array.tobytes()
        assert [r.record_data_bytes() for r in after.vlrs] == [r.record_data_bytes() for r in before.vlrs]
