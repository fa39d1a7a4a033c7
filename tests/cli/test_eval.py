"""`poem eval` scores what `poem run` answers, and `compile` can be told what a graph's numbers mean."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import poem_compile
import poem_models
from cloud_samples import ply_header
from poem_cli.main import main
from poem_runtime import PoemError, artifact, load
from poem_runtime.format.description import Preprocessing
from tiny_models import CLASSIFIER, SEGMENTER, compiled, onnx_model

RELEASED = Path(__file__).parents[1] / "formats" / "version-1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture
def poem(capsys):
    def call(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return call


def scans(count=24, width=3):
    """Lopsided clouds of many sizes in millimetres, each with a stray and a missing return."""
    for seed in range(count):
        random = np.random.default_rng(seed)
        points = random.random((random.integers(20, 400), 3)) ** random.uniform(0.2, 5, 3) * random.uniform(
            -900, 900, 3
        )
        points[:2] = [[9e4, 0, 0], [np.nan] * 3]
        yield np.column_stack([points, random.integers(0, random.integers(9, 256), (len(points), width - 3))])


def extents_graph(weights=None, *ending):
    """Its logits are weighted sums of a cloud's largest coordinates. `ending` are nodes from "logits" to "answer"."""
    weights = np.float32(np.eye(3) if weights is None else weights)
    nodes = [
        helper.make_node("ReduceMax", ["points"], ["extents"], axes=[1], keepdims=0),
        helper.make_node("MatMul", ["extents", "weights"], ["logits"]),
        *ending,
    ]
    points = helper.make_tensor_value_info("points", TensorProto.FLOAT, ["batch", "points", 3])
    output = helper.make_empty_tensor_value_info("answer" if ending else "logits")
    graph = helper.make_graph(nodes, "extents", [points], [output], [numpy_helper.from_array(weights, "weights")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=10)


def filed_by_answer(poem, model, *options):
    """Put each scan in the folder of the class that `run` gives it."""
    Path("scans").mkdir()
    for number, scan in enumerate(scans()):
        np.save(f"scans/{number}.npy", scan)
    results = poem("run", model, "scans", *options)
    for result in results:
        Path("set", result["label"]).mkdir(parents=True, exist_ok=True)
        Path(result["file"]).rename(Path("set", result["label"], Path(result["file"]).name))
    assert len({result["index"] for result in results}) > 1
    return np.mean([result["unknown"] for result in results])


@pytest.mark.parametrize("options", [(), ("--up", "y")])
def test_a_bare_graph_scores_what_it_answers_in_folders_that_are_numbers(poem, options):
    onnx.save(extents_graph(np.eye(12)[[2, 10, 11]]), "bare.onnx")
    poem_compile.compile("bare.onnx").save("bare.poem")
    unknown = filed_by_answer(poem, "bare.poem", *options)
    scores = poem("eval", "bare.poem" if options else "bare.onnx", "--data", "set", *options)
    assert (scores["accuracy"], scores["unknown"]) == (1, unknown)
    assert 0 < unknown < 1


@pytest.mark.parametrize(
    "weights, ending",
    [
        ([[-1], [1], [0]], []),
        ([[-1], [1], [0]], [helper.make_node("Sigmoid", ["logits"], ["answer"])]),
        (np.eye(3, 2), [helper.make_node("ArgMax", ["logits"], ["answer"], axis=1, keepdims=0)]),
    ],
)
def test_one_logit_one_probability_or_a_class_number_gives_its_class(poem, weights, ending):
    built = poem_compile.compile(extents_graph(weights, *ending), labels=["wide", "long"])
    built.save("two.poem")
    program = built.save_standalone("out")[0]
    filed_by_answer(poem, "two.poem")
    files = sorted(Path("set").glob("*/*.npy"))
    in_c = json.loads(subprocess.run([program, "run", *files, "--json"], capture_output=True).stdout)
    for file, printed in zip(files, in_c, strict=True):
        found = load(built).predict(np.load(file))
        x, y, _ = found.inputs.max(0)
        assert printed["label"] == found.label == file.parent.name == ("long" if y > x else "wide")
        sure = 1 if len(weights[0]) == 2 else 1 / (1 + np.exp(-abs(y - x)))
        assert [printed["confidence"], found.confidence] == pytest.approx([sure] * 2, 1e-5)
    assert poem("eval", "two.poem", "--data", "set")["accuracy"] == 1


def test_a_checkpoint_scores_what_its_released_artifact_answers(poem):
    filed_by_answer(poem, RELEASED.with_suffix(".poem"), "--up=-z")
    assert poem("eval", RELEASED.with_suffix(".safetensors"), "--data", "set", "--up=-z")["accuracy"] == 1


def test_colours_in_an_npz_file_and_in_ply_files_are_the_same_input(poem):
    clouds = np.stack([scan[2:20].astype(np.float32) for scan in scans(12, 6)])
    np.savez("set.npz", points=clouds, labels=np.zeros(12, int), channels=["colors"])
    training = poem_models.data.load("set.npz", points=96)
    model = compiled(replace(CLASSIFIER, preprocessing=training.description.preprocessing))
    model.save("colours.poem")
    for number, cloud in enumerate(clouds):
        header = ply_header("binary_little_endian", 18, *(f"property uchar {c}" for c in ("red", "green", "blue")))
        Path(f"{number}.ply").write_bytes(header + np.rec.fromarrays(cloud.T, formats="f4,f4,f4,u1,u1,u1").tobytes())
    results = poem("run", "colours.poem", *(f"{number}.ply" for number in range(12)))
    np.testing.assert_array_equal(np.float32([result["logits"] for result in results]), load(model)(training.points))
    assert training.points[..., 3:].max() <= 1


def test_segmentation_scores_every_point_of_the_file(poem):
    compiled(SEGMENTER).save("parts.poem")
    clouds = np.random.default_rng(0).random((4, 500, 3))
    parts = np.stack([load("parts.poem").predict(cloud, "lamp").labels for cloud in clouds])
    parts[:, :50] = 2 + (parts[:, :50] - 1) % 4
    compiled(replace(SEGMENTER, labels=("Mug_0", "Mug_1", *(f"Lamp_{n}" for n in range(4))))).save("parts.poem")
    np.savez("set.npz", points=clouds, labels=[1] * 4, parts=parts, class_names=["mug", "lamp"], part_offsets=[0, 2, 6])
    assert poem("eval", "parts.poem", "--data", "set.npz")["accuracy"] == 0.9


def test_compile_takes_class_names_and_preprocessing_as_options():
    onnx.save(onnx_model(None), "bare.onnx")
    Path("names.txt").write_bytes("\ufeffa\r\nb, c\r\n\r\nd\r\ne\r\nf\r\ng\r\n".encode())
    options = "--labels names.txt --points 50 --normalisation centre --up y --least-points 9"
    assert main(f"compile bare.onnx -o named.poem {options}".split()) == 0
    description = artifact.read("named.poem").manifest.description
    assert description.labels == ("a", "b, c", "d", "e", "f", "g")
    assert description.preprocessing == Preprocessing(50, "centre", "y", least_points=9)
    found = load("named.poem").predict([[0, 0, 1], [0, 0, 5]])
    assert (found.label, sorted(found.inputs[:2].tolist())) == (
        description.labels[found.index],
        [[0, -2, 0], [0, 2, 0]],
    )


@pytest.mark.parametrize(
    "keywords, cause",
    [
        ({"labels": ["a", "b"]}, "6 classes apart, but 2 names"),
        ({"labels": "abcdef"}, "not one string"),
        ({"channels": ["normals"]}, "6 numbers a point, but the graph takes 3"),
        ({"points": 64}, "fixes its point count at 32"),
        ({"normalization": "none"}, "no keyword 'normalization'"),
    ],
)
def test_a_description_that_does_not_fit_the_graph_is_refused(keywords, cause):
    with pytest.raises(PoemError, match=cause):
        poem_compile.compile(onnx_model(None, channels_first_points=32), **keywords)
