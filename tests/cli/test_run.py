import csv
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import trimesh

from poem_cli.main import main
from poem_runtime import label_files, load
from poem_runtime.preparation.preprocess import normalise
from recorded import recording_of, records_of
from tiny_models import CLASSES, CLASSIFIER, SEGMENTER, clouds, compiled, onnx_model, require

CLOUDS = clouds(12, 96) + 3


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compiled().save("classes.poem")
    compiled(SEGMENTER).save("parts.poem")
    (tmp_path / "scans").mkdir()
    np.save("scans/a.npy", CLOUDS[0])
    np.savetxt("scans/b.xyz", CLOUDS[1])


def printed(capsys, command, status=0):
    assert main([*command.split(), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def test_one_bad_file_is_reported_and_the_rest_still_run(tmp_path, capsys):
    (tmp_path / "bad.ply").touch()
    bad, *good = printed(capsys, "run classes.poem bad.ply scans -o all.json", status=1)
    assert bad == {"file": "bad.ply", "error": "bad.ply: the file is empty"}
    assert [record["file"] for record in good] == ["scans/a.npy", "scans/b.xyz"]
    for record, cloud in zip(good, CLOUDS, strict=False):
        logits = load("classes.poem")(normalise(cloud))
        assert (record["label"], record["logits"]) == (CLASSES[logits.argmax()], logits.tolist())
    assert json.loads((tmp_path / "all.json").read_text()) == [bad, *good]


def test_a_coloured_ply_keeps_the_scans_coordinates(capsys):
    scan = np.random.default_rng(0).normal(size=(500, 3)) + 5e6
    np.save("map.npy", scan)
    (record,) = printed(capsys, "run parts.poem map.npy --category lamp -o out.ply")
    result = trimesh.load("out.ply")
    np.testing.assert_array_equal(result.vertices, scan)
    assert result.metadata["_ply_raw"]["vertex"]["data"]["label"].tolist() == record["labels"]
    pairs = {(label, bytes(color)) for label, color in zip(record["labels"], result.colors, strict=True)}
    assert len(pairs) == len(set(record["labels"])) == len({color for _, color in pairs}) > 1


def test_other_outputs(tmp_path, capsys):
    np.save("=a.npy", CLOUDS[0])
    (record,) = printed(capsys, "run classes.poem =a.npy -o all.csv")
    assert list(csv.reader((tmp_path / "all.csv").read_text().splitlines()))[1][:2] == ["'=a.npy", record["label"]]
    printed(capsys, "run classes.poem =a.npy -o logits.npy")
    assert np.load("logits.npy").tolist() == record["logits"]
    printed(capsys, "run parts.poem scans --category 0 -o labelled")
    assert sorted(path.name for path in (tmp_path / "labelled").iterdir()) == ["a.ply", "b.ply"]


def test_every_row_of_the_file_gets_a_label(capsys):
    np.save("gaps.npy", np.insert(CLOUDS[0], [0, 40], np.nan, 0))
    whole, gaps = printed(capsys, "run parts.poem scans/a.npy gaps.npy --category 0")
    assert gaps["labels"] == np.insert(whole["labels"], [0, 40], -1).tolist()
    printed(capsys, "run parts.poem gaps.npy --category 0 -o labels.npy")
    assert np.load("labels.npy").tolist() == gaps["labels"]


def test_too_few_points_are_shown_as_unknown(tmp_path, capsys):
    np.save("few.npy", CLOUDS[0][:2])
    (few,) = printed(capsys, "run classes.poem few.npy -o few.csv")
    assert few["unknown"] and few["confidence"] == load("classes.poem").predict(CLOUDS[0][:2]).confidence
    assert next(csv.DictReader((tmp_path / "few.csv").read_text().splitlines()))["unknown"] == "true"
    assert main(["run", "classes.poem", "few.npy"]) == 0
    assert capsys.readouterr().out.startswith(f"few.npy: unknown (best guess: {few['label']}, ")


def test_files_of_no_known_format_are_named(tmp_path, capsys):
    for name in ("a.rcp", "README.md", *(f"photo{number}.jpg" for number in range(10))):
        (tmp_path / "scans" / name).touch()
    assert main(["run", "classes.poem", "scans"]) == 0
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 2
    assert "format: a.rcp, photo0.jpg" in err and "photo6.jpg, and 3 with .jpg" in err and "README" not in err


def test_columns_settle_a_doubtful_file(capsys):
    np.savetxt("survey.csv", np.column_stack([np.arange(1001, 1097), CLOUDS[0][:, [1, 0, 2]]]), delimiter=",")
    assert "--columns" in printed(capsys, "run classes.poem survey.csv", status=1)[0]["error"]
    (survey,) = printed(capsys, "run classes.poem survey.csv --columns id,y,x,z")
    assert survey["logits"] == printed(capsys, "run classes.poem scans/a.npy")[0]["logits"]


def test_a_recording_gives_a_result_for_each_frame(tmp_path, capsys):
    sweeps = CLOUDS[:3].astype(np.float32)
    sweeps[1] = np.nan
    bag = recording_of(tmp_path, "bag", records_of(sweeps))
    bag.write_bytes(bag.read_bytes()[:-9])
    assert main(["run", "classes.poem", "drive.bag", "--json", "-o", "frames.csv"]) == 1
    out, err = capsys.readouterr()
    frames = json.loads(out)
    assert [(frame["file"], frame["topic"], frame["frame"]) for frame in frames] == [
        ("drive.bag", "/points", number) for number in range(3)
    ]
    assert frames[1]["error"] == "drive.bag frame 1: none of the 96 points is finite"
    assert frames[2]["logits"] == load("classes.poem").predict(sweeps[2]).logits.tolist()
    assert "3 frames of /points, recorded at 10.0 a second, read and labelled at" in err and "cut short" in err
    rows = list(csv.DictReader((tmp_path / "frames.csv").read_text().splitlines()))
    assert [(row["frame"], row["label"]) for row in rows] == [("0", frames[0]["label"]), ("2", frames[2]["label"])]


def test_a_bag_in_a_folder_is_labelled_from_python(tmp_path):
    recording_of(tmp_path / "scans", "ros2-sqlite3", records_of(CLOUDS[:2]))
    *results, rate = label_files(load("parts.poem"), "scans", out="labelled", category=0)
    assert [len(result.labels) for result in results] == [96] * 4 and "2 frames" in rate.message
    names = sorted(path.name for path in (tmp_path / "labelled").iterdir())
    assert names == ["a.ply", "b.ply", "drive_000000.ply", "drive_000001.ply"]


def test_another_cpus_artifact_runs_under_qemu(capsys):
    require("qemu-aarch64")
    compiled(CLASSIFIER, "pi4").save("pi.poem")
    (emulated,), (native,) = (printed(capsys, f"run {name}.poem scans/a.npy") for name in ("pi", "classes"))
    assert emulated["label"] == native["label"]
    np.testing.assert_allclose(emulated["logits"], native["logits"], atol=1e-4)


def test_results_are_replaced_and_scans_are_not(tmp_path, capsys):
    for _ in range(2):
        printed(capsys, "run classes.poem scans -o labelled")
        printed(capsys, "run classes.poem scans -o all.json")
    scan = trimesh.PointCloud(CLOUDS[0]).export(file_type="ply")
    (tmp_path / "scans" / "a.ply").write_bytes(scan)
    for output in ("scans", "scans/a.ply"):
        assert main(["run", "classes.poem", "scans/a.npy", "-o", output]) == 1
        assert "will not be replaced" in capsys.readouterr().err
    printed(capsys, "run classes.poem missing.ply -o all.json", status=1)
    assert (tmp_path / "scans" / "a.ply").read_bytes() == scan
    assert len(json.loads((tmp_path / "all.json").read_text())) == 2


@pytest.mark.parametrize(
    "command, cause",
    [
        ("run classes.poem scans/a.npy -o scans/a.npy", "one of the inputs"),
        ("run classes.poem scans -o one.ply", "one cloud, not 2"),
        ("run classes.poem scans -o out.xlsx", "cannot write"),
        ("run parts.poem scans/a.npy", "needs the object's category"),
        ("run parts.poem scans/a.npy --category sofa", "choose from Mug, Lamp"),
        ("eval classes.poem --data shapes", "not trained on box"),
        ("eval classes.poem --data nowhere", "nowhere: no such file"),
    ],
)
def test_refusals(capsys, command, cause):
    assert main(command.split()) == 1
    assert cause in capsys.readouterr().err
    np.testing.assert_array_equal(np.load("scans/a.npy"), CLOUDS[0])


def test_running_npy_and_text_and_reporting_import_only_numpy():
    script = "import sys; from poem_cli.main import main; main(['run', 'classes.poem', 'scans']);"
    script += "main(['report', 'classes.poem']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split()
    assert not {"torch", "tvm", "onnx", "scipy", "trimesh", "laspy", "pypcd4", "jinja2"} & set(modules)


def test_eval_matches_classes_by_name_and_turns_the_data_upright(tmp_path, capsys):
    answers = load("classes.poem")(normalise(CLOUDS)).argmax(1)
    answers[:3] = (answers[:3] + 1) % 6
    x, y, z = CLOUDS.transpose(2, 0, 1)
    np.savez("set_test.npz", points=np.stack([x, z, -y], -1), labels=5 - answers, class_names=CLASSES[::-1], up="y")
    (tmp_path / "model.onnx").write_bytes(onnx_model(CLASSIFIER).SerializeToString())
    for model in ("classes.poem", "model.onnx"):
        scores = printed(capsys, f"eval {model} --data set_test.npz")
        assert (scores["accuracy"], scores["count"]) == (9 / 12, 12)


def test_eval_scores_parts_and_rotation_is_seeded(capsys):
    description = replace(SEGMENTER, labels=("Mug_0", "Mug_1", "Lamp_0", "Lamp_1", "Lamp_2", "Lamp_3"))
    compiled(description).save("named.poem")
    parts = [load("named.poem").predict(cloud, "Lamp").labels for cloud in CLOUDS]
    names = {"class_names": ["Mug", "Lamp"], "part_offsets": [0, 2, 6]}
    np.savez("set_test.npz", points=CLOUDS, labels=np.ones(12, int), parts=parts, **names)
    scores = printed(capsys, "eval named.poem --data set_test.npz")
    assert scores["accuracy"] == scores["instance_miou"] == scores["class_miou"] == 1
    turned, again = (printed(capsys, "eval named.poem --data set_test.npz --rotate so3") for _ in range(2))
    assert turned == again
    assert turned["instance_miou"] < 1
