"""Reports with scores, with several models or targets, and as files for papers."""

import csv
import json
import math
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import poem_compile
from poem_cli.main import main
from poem_compile.verify import twin
from poem_runtime import confusion, load, report
from poem_runtime.artifact import Artifact
from poem_runtime.devices.bench import benchmark
from poem_runtime.format.records import Layer, Work
from poem_runtime.report import charts, svg
from tiny_models import CLASSES, CLASSIFIER, clouds, compiled, onnx_model, require

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A classifier, a copy with its classes shifted, and clouds labelled by the first but for every fourth."""
    folder = tmp_path_factory.mktemp("comparison")
    compiled().save(folder / "right.poem")
    graph = onnx_model(CLASSIFIER)
    last = next(tensor for tensor in graph.graph.initializer if tensor.name == "last")
    last.CopyFrom(numpy_helper.from_array(np.roll(numpy_helper.to_array(last), 1, 1), "last"))
    poem_compile.compile(graph).save(folder / "shifted.poem")
    points = clouds(24, 96)
    answers = np.array([load(compiled()).predict(cloud).index for cloud in points])
    truth = (answers + (np.arange(24) % 4 == 0)) % 6
    np.savez(folder / "data_test.npz", points=points, labels=truth, class_names=CLASSES)
    return folder, answers, truth


@pytest.fixture(autouse=True)
def folder(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in prepared[0].iterdir():
        Path(file.name).symlink_to(file)


def printed(capsys, command):
    assert main([*command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def texts(drawing):
    return {text.text: text for text in ElementTree.fromstring(drawing).iter(f"{SVG}text")}


def test_class_scores_are_those_worked_out_by_hand():
    truth, predicted = np.array([0, 0, 0, 0, 1, 1, -1]), np.array([0, 0, 1, -1, 1, 2, 0])
    scores = confusion.by_class(confusion.tally(predicted, truth, 4), "abcd")
    assert scores["confusion"] == [[2, 1, 0, 0], [0, 1, 1, 0], [0] * 4, [0] * 4]
    assert [list(entry.values()) for entry in scores["classes"]] == [
        ["a", 4, 1, 2 / 4, 2 / 2, 2 / 4],
        ["b", 2, 0, 1 / 2, 1 / 2, 1 / 3],
        ["c", 0, 0, None, 0, 0],
        ["d", 0, 0, None, None, None],
    ]
    lines = [line.split() for line in report.class_tables(scores).splitlines()]
    assert ["b", "c", "(1)", "2", "50.0%", "50.0%", "33.3%"] in lines
    assert ["0", "a", "2", "1", "."] in lines


def test_eval_and_the_report_give_the_same_confusion_matrix(prepared, capsys):
    _, answers, truth = prepared
    expected = np.zeros((6, 6), int)
    np.add.at(expected, (truth, answers), 1)
    figures = printed(capsys, "report right.poem --data data_test.npz -o page.html")
    assert figures["accuracy"] == figures["models"][0]["accuracy"] == 0.75
    assert figures["scores"]["confusion"] == expected.tolist()
    assert printed(capsys, "eval right.poem --data data_test.npz")["confusion"] == expected.tolist()
    assert 'aria-label="Confusion matrix"' in Path("page.html").read_text()
    assert main(["eval", "right.poem", "--data", "data_test.npz"]) == 0
    assert "Confusion matrix" in capsys.readouterr().out


def test_models_are_compared_by_accuracy_and_time(capsys):
    command = "report right.poem shifted.poem --data data_test.npz -o chart.svg -o rows.csv -o page.html --figures all"
    models = printed(capsys, command)["models"]
    assert [(model["title"], model["accuracy"]) for model in models] == [("right", 0.75), ("shifted", 0.25)]
    assert [bench["clouds"] for model in models for bench in model["measured"]] == ["given"] * 2
    labels = texts(Path("chart.svg").read_text())
    assert float(labels["right"].get("y")) < float(labels["shifted"].get("y"))
    assert Path("all/accuracy-against-time.svg").read_text() == Path("chart.svg").read_text()
    assert Path("all/shifted-confusion-matrix.svg").exists()
    assert Path("chart.svg").read_text() in Path("page.html").read_text()
    rows = list(csv.DictReader(Path("rows.csv").read_text().splitlines()))
    assert [float(row["median_ms"]) for row in rows] == [m["measured"][0]["latency_ms"]["median"] for m in models]


def test_one_model_s_benchmarks_for_different_boards_share_a_report(capsys):
    require("qemu-aarch64")
    onnx.save(onnx_model(CLASSIFIER), "tiny.onnx")
    for_pi = poem_compile.compile("tiny.onnx", "pi4", name="on_the_pi")
    for_pi.save("pi.poem")
    Path("pi.json").write_text(json.dumps(benchmark(for_pi, runs=3, profile=True)))
    Path("here.json").write_text(json.dumps(benchmark(compiled(), runs=3, profile=True)))
    here, both = compiled().manifest.target, "--bench pi.json --bench here.json"

    def targets(command):
        return [[bench["target"] for bench in model["measured"]] for model in printed(capsys, command)["models"]]

    assert targets(f"report right.poem {both} -o page.html") == [["pi4", here]]
    assert targets(f"report shifted.poem right.poem pi.poem {both}") == [[], [here], ["pi4"]]
    assert main(f"report shifted.poem {both}".split()) == 1
    assert "another artifact" in capsys.readouterr().err

    models = printed(capsys, f"report pi.poem right.poem {both} --data data_test.npz")["models"]
    assert [model["scores"]["target"] for model in models] == [here] * 2
    assert [dot.label for dot in charts.accuracy_against_cost(models)[0].dots] == ["right"]  # and none emulated


def test_a_time_at_another_point_count_is_not_set_beside_the_accuracy():
    Path("few.json").write_text(json.dumps(benchmark(compiled(), points=10, runs=3)))
    command = "report right.poem shifted.poem --bench few.json --data data_test.npz -o r.csv -o r.svg"
    assert main(command.split()) == 0
    rows = csv.DictReader(Path("r.csv").read_text().splitlines())
    assert [(row["points"], row["accuracy"], bool(row["median_ms"])) for row in rows] == [
        ("10", "", True),
        ("96", "0.75", False),
        ("96", "0.25", False),
    ]
    assert "counted, not timed" in texts(Path("r.svg").read_text())


def test_data_with_other_labels_can_still_time_one_model(capsys):
    assert printed(capsys, "report right.poem --time --data shapes")["accuracy"] is None
    assert main(["report", "right.poem", "shifted.poem", "--data", "shapes"]) == 1


def test_the_int8_twin_has_the_float_twin_s_products_in_bytes():
    layers = compiled().manifest.layers
    shapes = {}
    for make, op, position in ((twin.float_twin, "Conv", 1), (twin.int8_twin, "QLinearConv", 3)):
        model, feeds = make(layers, 50)
        stored = {tensor.name: tensor for tensor in model.graph.initializer}
        kernels = [stored[node.input[position]] for node in model.graph.node if node.op_type == op]
        shapes[kernels[0].data_type] = [tuple(kernel.dims) for kernel in kernels]
        (output,) = twin.open_session(model).run(None, feeds)
        assert output.shape == (1, 6, 1) and output.any()
    wanted = [(layer.outputs, layer.inputs, 1) for layer in layers]
    assert shapes == {onnx.TensorProto.FLOAT: wanted, onnx.TensorProto.INT8: wanted}


def test_dots_lie_on_their_axes_and_close_labels_keep_apart():
    dots = [charts.Dot(f"model-{n}", 1 + n / 100, 0.9 + n / 1e4, "here") for n in range(8)]
    dots.append(charts.Dot("slow and poor", 300, 0.5, "here"))
    axis = charts.Axis.logarithmic("ms", [dot.x for dot in dots], str)
    chart = charts.Scatter("", axis, charts.Axis.linear("score", 0.5, 0.91, str), dots)
    assert (axis.ticks, axis.position(10), chart.front("here")) == ([0.1, 1, 10, 100, 1000], 0.5, dots[:8])
    labels = texts(svg.draw(chart))
    places = [(float(labels[dot.label].get("x")), float(labels[dot.label].get("y"))) for dot in dots]
    assert min(math.dist(a, b) for n, a in enumerate(places) for b in places[:n]) > svg.FONT


def test_long_names_stay_whole_and_stay_text_in_svg_and_latex():
    long = "/backbone/set_abstraction_modules.2/shared_perceptron.layers.11/convolution_with_a_very_long_name/Conv"
    added = [Layer(name, "product", 2, 2, False, "", Work(4), 4, 0) for name in (long, "[a]_%$&#\\input{x}<\x1b")]
    manifest = compiled().manifest
    figures = report.build(Artifact(replace(manifest, layers=(*manifest.layers, *added)), b""))
    groups = ElementTree.fromstring(report.render(figures, ".svg")).iter(f"{SVG}g")
    *_, wrapped, odd = ([text.text for text in group.iter(f"{SVG}text")][:-1] for group in groups)
    assert "".join(wrapped) == long and len(wrapped) > 1 and all(line[-1] in "./" for line in wrapped[:-1])
    assert odd == ["[a]_%$&#\\input{x}<\\x1b"]
    escaped = r"{[}a]\_\%\$\&\#\textbackslash{}input\{x\}\textless{}\textbackslash{}x1b & float & "
    assert f"\n{escaped}" in report.render(figures, ".tex")
