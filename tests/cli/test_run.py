import csv
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import trimesh

from poem_cli.main import main
from poem_runtime import load
from poem_runtime.preparation.preprocess import normalise
from tiny_models import CLASSES, CLASSIFIER, SEGMENTER, clouds, compiled, onnx_model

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
