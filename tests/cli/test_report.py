import csv
import html
import json
import re
import subprocess
from dataclasses import replace

import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import poem_compile
import poem_models
from poem_cli.main import main
from poem_models import data
from poem_runtime import report
from poem_runtime.artifact import Artifact
from poem_runtime.devices.bench import benchmark
from poem_runtime.format.records import Layer, Work
from tiny_models import CLASSIFIER, compiled, require

HOSTILE = '=cmd|<img src=x onerror="alert(1)">*[a](http://b.invalid)\n\x1b[2J'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compiled().save("tiny.poem")


@pytest.fixture(scope="module")
def timing():
    return benchmark(compiled(), runs=5, profile=True)


def printed(capsys, command):
    assert main([*command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def with_layers(*layers):
    manifest = compiled().manifest
    description = replace(CLASSIFIER, name=HOSTILE, labels=(HOSTILE,) * 6)
    return Artifact(replace(manifest, layers=manifest.layers + layers, description=description), b"")


def test_counts_are_the_spelled_out_products_for_any_target(capsys):
    compiled(CLASSIFIER, "pi4").save("pi.poem")
    figures = printed(capsys, "report pi.poem --points 1000")
    real, binary = 3 * 64 + 64 + 128 + 128 * 6, 64 * 128 + 128 * 128
    paper = figures["paper_model"]
    assert [paper[key] for key in ("flops", "bops", "float_params", "binary_params")] == [real, binary] * 2
    assert (paper["computation"], paper["memory_bits"]) == (64 * real + binary, 32 * real + binary)
    assert paper["memory_ratio"] == 32 * (real + binary) / (32 * real + binary)
    assert (figures["counted"]["flops"], figures["counted"]["bops"]) == (1000 * 3 * 64 + 128 * 6, 1000 * binary)
    assert [layer["packed"] for layer in figures["layers"]] == [False, True, True, False]
    assert [layer["weight_bytes"] for layer in figures["layers"][1:3]] == [64 * 128 // 8, 128 * 128 // 8]


def test_pointnet_counts_match_pytorchs_flop_counter():
    torch.manual_seed(0)
    net = poem_models.create("pointnet", classes=40).eval()
    artifact = poem_compile.compile(net)
    for points in (7, 100):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            net(torch.rand(1, points, 3))
        figures = report.build(artifact, points=points)
        assert 2 * (figures["counted"]["flops"] + figures["counted"]["bops"]) == counter.get_total_flops()
        assert figures["counted"]["flops"] == points * (2 * 3 * 64 + 3 * 3 + 64 * 64) + 256 * 40
    assert figures["paper_model"]["binary_params"] == 3_438_848


def test_geometry_has_rows_and_totals_of_its_own():
    search = Layer("search", "geometry", 3, 20, False, "", Work(per_pair=3), 0, 0)
    plain, figures = report.build(compiled(), points=50), report.build(with_layers(search), points=50)
    assert (figures["counted"]["flops"], figures["counted"]["geometry_flops"]) == (
        plain["counted"]["flops"],
        3 * 50 * 50,
    )
    assert figures["speedup"]["counted"] < plain["speedup"]["counted"]


def test_a_scene_network_s_counts_are_called_upper_bounds_and_get_no_twin(capsys):
    manifest = compiled().manifest
    kernels = (replace(manifest.kernels[0], name="sort_into_cells"), *manifest.kernels[1:])
    Artifact(replace(manifest, kernels=kernels), compiled().image).save("scene.poem")
    figures = printed(capsys, "report scene.poem --time")
    assert figures["measured"][0]["float_twin_ms"] is None
    assert "upper bounds" in report.render(figures) and "upper bounds" not in report.render(report.build(compiled()))


def test_benches_stand_side_by_side_and_only_real_ones_get_a_speedup(timing):
    board = timing | {"device": {"architecture": "aarch64"}, "emulated": True}
    figures = report.build(compiled(), [board, timing], float_twin_ms=8 * timing["latency_ms"]["median"])
    assert [bench["speedup"] for bench in figures["measured"]] == [None, 8]
    assert sum(figures["measured"][1]["layer_ms"].values()) == pytest.approx(sum(s["ms"] for s in timing["profile"]))
    assert "1: aarch64, emulated" in report.render(figures)
    assert report.build(compiled(), [board], float_twin_ms=1)["speedup"]["measured"] is None


def test_time_adds_a_measurement_and_both_twins(capsys):
    (bench,) = printed(capsys, "report tiny.poem --time")["measured"]
    assert bench["speedup"] == bench["float_twin_ms"] / bench["latency_ms"]["median"]
    assert bench["int8_speedup"] == bench["int8_twin_ms"] / bench["latency_ms"]["median"]
    assert len(bench["profile"]) == len(compiled().manifest.kernels)


@pytest.mark.parametrize(
    "change, cause",
    [
        ("", "empty"),
        ("latency: 3", "not the JSON"),
        ("[]", "no 'artifact'"),
        ({"artifact": "0123"}, "another artifact"),
        ({"latency_ms": {"min": 1, "median": float("nan"), "p99": 2}}, "'median' cannot be nan"),
        ({"latency_ms": {"min": 0, "median": 0, "p99": 0}}, "positive"),
        ({"threads": "many"}, "'threads' cannot be"),
        ({"profile": [{"kernel": "a", "layer": "b", "ms": 1}]}, "profile has 1 kernels"),
    ],
)
def test_bad_bench_files_are_refused_by_name(tmp_path, capsys, timing, change, cause):
    (tmp_path / "pi.json").write_text(change if isinstance(change, str) else json.dumps(timing | change))
    assert main(["report", "tiny.poem", "--bench", "pi.json", "-o", "out.html"]) == 1
    assert re.fullmatch(f"poem: pi.json: .*{cause}.*\n", capsys.readouterr().err)
    assert not (tmp_path / "out.html").exists()


def test_names_and_reasons_stay_text_in_every_format():
    figures = report.build(with_layers(Layer(HOSTILE, "product", 2, 2, False, "its inputs are real", Work(4), 4, 0)))
    page, markdown, table, terminal = (report.render(figures, suffix) for suffix in (".html", ".md", ".csv", ".txt"))
    assert all("its inputs are real" in text for text in (page, markdown, table, terminal))
    assert "<img" not in page + markdown
    assert HOSTILE in html.unescape(page)
    assert "\n| =cmd\\|&lt;img" in markdown
    assert "\\*\\[a\\](http\\://" in markdown
    assert list(csv.reader(table.splitlines(keepends=True)))[-1][0] == f"'{HOSTILE}"
    assert "\x1b" not in terminal


def test_the_page_is_self_contained_and_chromium_draws_its_plots(tmp_path, timing):
    (tmp_path / "here.json").write_text(json.dumps(timing))
    assert main(["report", "tiny.poem", "--bench", "here.json", "-o", "page.html"]) == 0
    page = (tmp_path / "page.html").read_text()
    assert page.count('<svg class="plot"') == 4
    assert not re.search(r"<script|<link|src=|href=|url\(", page)
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--window-size=1100,1800",
    ]
    files = [f"--user-data-dir={tmp_path}/profile", f"--screenshot={tmp_path}/page.png", f"file://{tmp_path}/page.html"]
    subprocess.run([require("chromium"), *flags, *files], check=True, capture_output=True, timeout=120)
    with Image.open("page.png") as image:
        areas = {color: area for area, color in image.convert("RGB").getcolors(1 << 24)}
    packed, real = (0x00, 0x72, 0xB2), (0xE6, 0x9F, 0x00)
    assert min(areas[packed], areas[real]) > 2000


def test_segmentation_is_drawn_beside_the_float_models(tmp_path, capsys):
    torch.manual_seed(0)
    description = data.load("shapes", "val", 32, "segment").description
    for name, binary in (("float", False), ("binary", True)):
        net = poem_models.create("pointnet-lite", 12, "segment", binary, categories=6)
        net.description = description
        poem_models.save(net, name)
    figure = printed(capsys, "report binary --compare float --data shapes --clouds 2 -o page.html")["segmentation"]
    assert [view["title"] for view in figure["clouds"][0]["views"]] == ["Ground truth", "float", "binary"]
    assert all(set(view["labels"]) <= {6, 7} for view in figure["clouds"][1]["views"])
    assert (tmp_path / "page.html").read_text().count("<circle") == 2 * 3 * 32


def test_the_papers_table_is_worked_out_from_the_networks(capsys):
    rows = printed(capsys, "report --paper-table")
    assert [row["network"] for row in rows[::2]] == ["pointnet", "pointnet2-msg", "dgcnn"]
    assert (rows[1]["ours"]["binary_params"], rows[5]["ours"]["binary_params"]) == (3_438_848, 1_794_048)
    for row in rows:
        for key in ("float_params", "binary_params"):
            assert row["ours"][key] == pytest.approx(row["printed"][key], abs=15_000)
