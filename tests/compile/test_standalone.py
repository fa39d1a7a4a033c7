"""`poem-run`, the libraries and the header, against Python's `predict`."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from elftools.elf.elffile import ELFFile
from numpy.testing import assert_allclose, assert_array_equal

import poem_compile
from poem_runtime import load, read_cloud
from poem_runtime.format.description import Preprocessing
from poem_runtime.preparation.pipeline import prepare
from tiny_models import CLASSES, CLASSIFIER, SEGMENTER, clouds, compiled, expected, onnx_model, require

EXAMPLE = Path(__file__).parents[2] / "examples" / "classify.c"


@pytest.fixture(scope="module")
def standalone(tmp_path_factory):
    @cache
    def folder_of(description=CLASSIFIER, target="host"):
        folder = tmp_path_factory.mktemp("standalone")
        compiled(description, target).save_standalone(folder)
        return folder

    return folder_of


def call(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def scan(count, extra=0, seed=0):
    """A lopsided object in map coordinates, where float32 would lose its shape."""
    random = np.random.default_rng(seed)
    xyz = random.exponential((1, 0.5, 0.2), (count, 3)) + np.array([500_000, 4_000_000, 30])
    return np.hstack([xyz, random.random((count, extra))])


def scans():
    with_gaps, one_zero = scan(900), scan(500)
    with_gaps[::7], with_gaps[3::50, 1], one_zero[9] = 0, np.nan, 0
    return [scan(1), scan(40), scan(96), scan(97), scan(20_011), with_gaps, one_zero, np.ones((5, 3)), scan(300, 2)]


def saved(folder, arrays):
    paths = [folder / f'scan "{number}".npy' for number in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        np.save(path, array)
    return paths


def assert_same_classes(program, artifact, paths, *options, up=None):
    results = json.loads(call(*program, "run", *paths, "--json", *options).stdout)
    for path, result in zip(paths, results, strict=True):
        prediction = load(artifact).predict(read_cloud(path), up=up)
        assert (result["file"], result["label"]) == (str(path), prediction.label)
        assert (result["unknown"], result["confidence"]) == (
            prediction.unknown,
            pytest.approx(prediction.confidence, 1e-5),
        )
        assert result["dropped"] == prediction.dropped
        assert_allclose(result["logits"], prediction.logits, rtol=1e-7)


def test_the_runner_classifies_as_predict_does(standalone, tmp_path):
    cloud = scan(300) - scan(1)
    layouts = [cloud.astype("f4"), cloud.astype(">f4"), np.asfortranarray(cloud), cloud.T.copy(), cloud[None]]
    layouts += [(cloud * 1000).astype(">i2"), cloud[:50].T]
    paths = saved(tmp_path, scans() + layouts)
    np.c_[cloud, np.full(300, 0.5)].astype("f4").tofile(tmp_path / "KITTI.BIN")
    np.c_[cloud, np.full((300, 2), 7)].astype("f4").tofile(tmp_path / "sweep.pcd.bin")
    program = [standalone() / "poem-run"]
    assert_same_classes(program, compiled(), [*paths, tmp_path / "KITTI.BIN", tmp_path / "sweep.pcd.bin"])
    assert_same_classes(program, compiled(), paths[:5], "--up=-y", "--threads", "2", up="-y")
    assert call(*program, "run", paths[4]).stdout == f"{paths[4]}: {load(compiled()).predict(scans()[4]).label}\n"
    assert "unknown (best guess: " in call(*program, "run", paths[0]).stdout


@pytest.mark.parametrize(("target", "qemu"), [("pi4", "qemu-aarch64"), ("armv7", "qemu-arm")])
def test_an_arm_runner_is_static_and_classifies_alike(standalone, tmp_path, target, qemu):
    program = standalone(CLASSIFIER, target) / "poem-run"
    with program.open("rb") as file:
        assert not {"PT_INTERP", "PT_DYNAMIC"} & {segment["p_type"] for segment in ELFFile(file).iter_segments()}
    assert_same_classes([require(qemu), program], compiled(), saved(tmp_path, scans()))
    assert "passed" in call(require(qemu), program, "verify").stdout


@pytest.mark.parametrize(
    "steps",
    [
        Preprocessing(96, up="y", channels=("normals",), frame="svd"),
        Preprocessing(96, channels=("intensity", "colors"), frame="moment"),
        Preprocessing(96, channels=("normals", "colors"), scales=(1, 255)),
        None,
    ],
)
def test_channels_frames_and_bare_graphs_are_prepared_alike(standalone, tmp_path, steps):
    description = steps and replace(CLASSIFIER, preprocessing=steps)
    arrays = [scan(count, steps.width - 3, count) if steps else clouds(1, count)[0] for count in (80, 700, 3000)]
    for array in arrays if steps else ():
        if "normals" in steps.channels:
            array[:, 3:6] /= np.linalg.norm(array[:, 3:6], axis=1, keepdims=True)
            array[:, 6:] *= 255
        else:
            array[:, 3:] = np.round(array[:, 3:] * 255)
    program = [standalone(description) / "poem-run"]
    assert_same_classes(program, compiled(description), saved(tmp_path, arrays), "--up", "x", up="x")
    if steps and steps.scales:
        in_order, swapped = saved(tmp_path, [arrays[0], arrays[0][:, [0, 1, 2, 6, 7, 8, 3, 4, 5]]])
        assert "normals are not in the columns" in call(*program, "run", swapped).stderr
        inputs = [
            np.sort(load(compiled(description)).predict(read_cloud(path)).inputs[:80], 0)
            for path in (in_order, swapped)
        ]
        assert_allclose(*inputs, atol=0.002)


@pytest.mark.parametrize(("target", "qemu"), [("host", None), ("pi4", "qemu-aarch64"), ("armv7", "qemu-arm")])
def test_the_runner_labels_every_point_as_predict_does(standalone, tmp_path, target, qemu):
    paths, program = (
        saved(tmp_path, scans()),
        [*map(require, filter(None, [qemu])), standalone(SEGMENTER, target) / "poem-run"],
    )
    results = json.loads(call(*program, "run", *paths, "--json", "--category", "LAMP").stdout)
    for path, result in zip(paths, results, strict=True):
        assert_array_equal(result["labels"], load(compiled(SEGMENTER)).predict(np.load(path), "lamp").labels)
    assert len(set(results[4]["labels"])) > 1
    assert "give --category" in call(*program, "run", paths[0]).stderr
    assert "unknown category 2" in call(*program, "run", paths[0], "--category", "2").stderr


def test_bad_files_are_reported_and_the_rest_still_run(standalone, tmp_path):
    arrays = [np.zeros((0, 3)), np.zeros((4, 2)), np.zeros((2, 4, 3)), np.full((4, 3), np.nan), np.zeros((4, 3), "c8")]
    arrays += [np.c_[np.arange(1001, 1051), scan(50)], scan(5, 7)]
    *bad, good = saved(tmp_path, [*arrays, scan(50)])
    contents = {
        "empty.npy": b"",
        "cut.npy": good.read_bytes()[:-1],
        "head.npy": good.read_bytes()[:40],
        "odd.bin": b"\0" * 30,
    }
    contents |= {"three.bin": (-np.ones((8, 3), "f4")).tobytes(), "scan.ply": b"ply\n"}
    contents["indoors.bin"] = (scan(400) - scan(400).min(0)).astype("f4").tobytes()
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    bad += [tmp_path / name for name in (*contents, "missing.npy", ".")]
    done = call(standalone() / "poem-run", "run", *bad, good, "--json")
    assert done.returncode == 1
    assert ["error" in result for result in json.loads(done.stdout)] == [True] * len(bad) + [False]
    assert [line.split(": ")[1] for line in done.stderr.splitlines()] == list(map(str, bad))


@pytest.mark.parametrize(
    "arguments", ["", "train", "run", "bench --threads 0", "bench --points", "bench --runs 1x", "verify -x"]
)
def test_a_bad_command_line_gets_one_line(standalone, arguments):
    done = call(standalone() / "poem-run", *arguments.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


def test_the_example_builds_and_runs_with_either_library(tmp_path):
    artifact = poem_compile.compile(onnx_model(CLASSIFIER), name="model")
    artifact.save_standalone(tmp_path)
    text = "".join(f"{x!r} {y!r} {z!r}\n" for x, y, z in scan(500).tolist())
    for library in (["libpoem_model.a"], ["-L.", "-lpoem_model", f"-Wl,-rpath,{tmp_path}"]):
        flags = ("-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I.", "-pthread")
        built = call(require("cc"), EXAMPLE, *library, *flags, "-o", "classify", cwd=tmp_path)
        assert built.stderr == ""
        assert call(tmp_path / "classify", input=text).stdout == f"{load(artifact).predict(scan(500)).label}\n"
    assert "no usable points" in call(tmp_path / "classify", input="").stderr


CMAKE_LISTS = """
cmake_minimum_required(VERSION 3.10)
project(robot C)
find_package(poem_model REQUIRED)
foreach(kind static shared)
  add_executable(${kind} ${EXAMPLE})
  target_link_libraries(${kind} poem_model::${kind})
endforeach()
"""


def test_cmake_and_pkg_config_find_the_library_and_cmake_refuses_another_cpus(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(CMAKE_LISTS)
    text, label = (
        "".join(f"{x!r} {y!r} {z!r}\n" for x, y, z in scan(500).tolist()),
        load(compiled()).predict(scan(500)).label,
    )

    def configure(target, build, *options):
        return call(
            require("cmake"),
            "-B",
            build,
            f"-DCMAKE_PREFIX_PATH={tmp_path / target}",
            f"-DEXAMPLE={EXAMPLE}",
            *options,
            cwd=tmp_path,
        )

    for target in ("host", "pi4"):
        poem_compile.compile(onnx_model(CLASSIFIER), target, name="model").save_standalone(tmp_path / target)
    assert "another --target" in " ".join(configure("pi4", "wrong").stderr.split())
    assert configure("host", "native").stderr == call("cmake", "--build", "native", cwd=tmp_path).stderr == ""
    flags = call(require("pkg-config"), "--cflags", "--libs", tmp_path / "host" / "poem_model.pc").stdout.split()
    assert call(require("cc"), EXAMPLE, *flags, "-static", "-o", tmp_path / "native" / "flags").stderr == ""
    for program in ("static", "shared", "flags"):
        assert call(tmp_path / "native" / program, input=text).stdout == f"{label}\n"

    cross = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DCMAKE_EXE_LINKER_FLAGS=-static"
    assert configure("pi4", "cross", *cross, f"-DCMAKE_C_COMPILER={require('aarch64-linux-gnu-gcc')}").stderr == ""
    assert call("cmake", "--build", "cross", "--target", "static", cwd=tmp_path).stderr == ""
    assert call(require("qemu-aarch64"), tmp_path / "cross" / "static", input=text).stdout == f"{label}\n"


SENSOR = r"""
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include "poem_tiny.h"

int main(void) {
    static char records[300][23];
    assert(fread(records, sizeof records, 1, stdin) == 1);
    poem_tiny_field fields[] = {{11, POEM_TINY_FLOAT64}, {1, POEM_TINY_FLOAT32},
                                {19, POEM_TINY_INT32}, {7, POEM_TINY_UINT16}};
    poem_tiny_cloud cloud = {.points = records, .count = 300, .fields = fields};
    poem_tiny_context *context;
    int32_t label;
    assert(poem_tiny_open(&context, 1, 1, NULL, 0) == POEM_TINY_OK);
    assert(poem_tiny_predict(context, &cloud, 0, &label, NULL) == POEM_TINY_BAD_ARGUMENT);
    cloud.stride = sizeof *records;
    assert(poem_tiny_predict(context, &cloud, 0, &label, NULL) == POEM_TINY_OK);
    const poem_tiny_result *result = poem_tiny_last_result(context);
    assert(result->points == POEM_TINY_POINTS && result->dropped == 1 && !result->unknown);
    fwrite(result->inputs, sizeof(float[POEM_TINY_INPUT_CHANNELS]), POEM_TINY_POINTS, stdout);
    fields[3].type = 9;
    assert(poem_tiny_predict(context, &cloud, 0, &label, NULL) == POEM_TINY_BAD_ARGUMENT);
    poem_tiny_observe(NULL, NULL, NULL);
    return poem_tiny_schedule(NULL) || poem_tiny_last_result(NULL);
}
"""


@pytest.mark.parametrize("target", ["host", "pi4"])
def test_c_reads_a_sensors_packed_records_in_place(standalone, tmp_path, target):
    steps = Preprocessing(96, channels=("intensity",), scales=(1024,))
    folder = standalone(replace(CLASSIFIER, preprocessing=steps), target)
    compiler, *qemu = ["cc"] if target == "host" else ["aarch64-linux-gnu-gcc", require("qemu-aarch64")]
    (tmp_path / "main.c").write_text(SENSOR)
    flags = f"-I{folder}", *folder.glob("*.a"), "-static", "-pthread"
    assert call(require(compiler), "main.c", *flags, "-o", "main", cwd=tmp_path).stderr == ""
    layout = {"names": list("xyzi"), "formats": ["f8", "f4", "i4", "u2"], "offsets": [11, 1, 19, 7]}
    records = np.frombuffer(bytearray(b"\xff" * 300 * 23), np.dtype(layout))
    for name, values in zip("xyzi", np.random.default_rng(0).uniform((-90, -90, -90, 0), 900, (300, 4)).T, strict=True):
        records[name] = values
    records["y"][7] = np.nan
    done = subprocess.run([*qemu, tmp_path / "main"], input=records.tobytes(), capture_output=True, check=True)
    assert done.stdout == prepare(np.column_stack([records[name] for name in "xyzi"]), steps).inputs.tobytes()


ON_A_LAPTOP = """
import ctypes, os, sys
import numpy, onnx, onnx_ir, tvm
for name in "uname fork memfd_create sched_getaffinity sysconf fchmod fchown getuid geteuid O_CLOEXEC".split():
    delattr(os, name)
sys.platform, ctypes.CDLL, os.environ["PATH"] = "win32", None, ""
sys.modules.update(fcntl=None, resource=None)
import poem_compile, poem_runtime.preparation.pipeline
artifact = poem_compile.compile("tiny.onnx", "pi4")
artifact.save("tiny.poem"), artifact.save_standalone("out")
"""


def test_compiling_for_a_board_makes_no_call_that_only_linux_has(tmp_path):
    onnx.save(onnx_model(CLASSIFIER), tmp_path / "tiny.onnx")
    assert call(sys.executable, "-c", ON_A_LAPTOP, cwd=tmp_path).stderr == ""
    assert (tmp_path / "tiny.poem").read_bytes() == compiled(CLASSIFIER, "pi4").to_bytes()


TWO_MODELS = r"""
#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "poem_parts.h"
#include "poem_tiny.h"

int main(void) {
    static float points[200][3], output[201][6];
    assert(fread(points, sizeof points, 1, stdin) == 1);
    size_t size = poem_tiny_workspace_size(200, 2);
    char *memory = memset(malloc(size + 2), 0xA5, size + 2);
    poem_tiny_context *tiny;
    poem_parts_context *parts;
    assert(poem_tiny_workspace_size(0, 1) == 0);
    assert(poem_tiny_open(&tiny, 200, 0, NULL, 0) == POEM_TINY_BAD_ARGUMENT);
    assert(poem_tiny_open(&tiny, 200, 2, memory, size - 1) == POEM_TINY_SMALL_WORKSPACE && !tiny);
    assert(poem_tiny_open(&tiny, 200, 2, memory + 1, size) == POEM_TINY_OK);
    assert(poem_parts_open(&parts, 200, 1, NULL, 0) == POEM_PARTS_OK);
    assert(poem_tiny_self_test(tiny, NULL) == POEM_TINY_OK);
    assert(poem_tiny_run(tiny, *points, 200, 0, output[0]) == POEM_TINY_OK);
    assert(poem_parts_run(parts, *points, 200, 1, output[1]) == POEM_PARTS_OK);
    assert(poem_tiny_run(tiny, *points, 201, 0, output[0]) == POEM_TINY_BAD_COUNT);
    assert(poem_tiny_run(tiny, NULL, 200, 0, output[0]) == POEM_TINY_BAD_ARGUMENT);
    assert(poem_parts_run(parts, *points, 200, 2, output[1]) == POEM_PARTS_BAD_CATEGORY);
    points[199][2] = NAN;
    assert(poem_tiny_run(tiny, *points, 200, 0, output[0]) == POEM_TINY_NOT_FINITE);
    poem_tiny_close(tiny), poem_parts_close(parts);
    assert(memory[0] == (char)0xA5 && memory[size + 1] == (char)0xA5);
    for (int label = 0; poem_tiny_label(label); label++) fprintf(stderr, "%s\n", poem_tiny_label(label));
    return fwrite(output, sizeof output, 1, stdout) != 1;
}
"""


def test_two_models_link_into_one_program_and_return_error_codes(standalone, tmp_path):
    (tmp_path / "main.c").write_text(TWO_MODELS)
    folders = (standalone(), standalone(SEGMENTER))
    inputs = [item for folder in folders for item in (f"-I{folder}", *folder.glob("*.a"))]
    assert call(require("cc"), "main.c", *inputs, "-pthread", "-o", "main", cwd=tmp_path).stderr == ""
    cloud = clouds(1, 200)[0]
    done = subprocess.run([tmp_path / "main"], input=cloud.tobytes(), capture_output=True)
    assert tuple(done.stderr.decode().splitlines()) == CLASSES
    output = np.frombuffer(done.stdout, np.float32).reshape(201, 6)
    assert_array_equal(output, np.vstack([expected(cloud)[0], expected(cloud, 1)[0]]))
