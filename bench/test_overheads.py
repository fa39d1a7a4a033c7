"""What it costs to get to the kernels: Python, C and the commands, start-up, and compiling."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import poem_compile
import poem_runtime
from poem_runtime.artifact import read
from poem_runtime.devices.bench import benchmark as time_in_c
from speed.artifacts import CLASSIFIERS, compiled, ours, source, weights_of
from speed.clouds import clouds
from speed.timing import Contender

START_UP = """
import sys, time, numpy
cloud = numpy.load(sys.argv[2])
start = time.perf_counter()
import poem_runtime
poem_runtime.load(sys.argv[1])(cloud)
print(time.perf_counter() - start)
"""


@pytest.fixture(scope="module")
def cloud_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("clouds") / "cloud.npy"
    np.save(path, clouds()[0])
    return path


def process(*command):
    return Contender(lambda _: subprocess.run(command, check=True, capture_output=True, text=True).stdout, [None])


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_python_c_and_command(name, timed, cloud_file):
    artifact, inputs = compiled(source(name)), clouds(count=16)
    bare, command = 'python -c "import numpy"', "poem run, whole process"
    contenders = {
        "Python": ours(source(name), inputs),
        command: process(Path(sys.executable).with_name("poem"), "run", artifact, cloud_file),
        bare: process(sys.executable, "-c", "import numpy"),
    }
    assert poem_runtime.load(artifact).predict(np.load(cloud_file)).label in contenders[command].first_answer()
    result = timed(contenders, 1 if name == "pointnet" else 0, weights=weights_of(name))
    result.milliseconds["C, just afterwards"] = time_in_c(read(artifact), clouds=inputs, runs=64)["latency_ms"][
        "median"
    ]
    if name == "pointnet":
        result.at_most(
            100, "poem run beyond importing NumPy, ms", result.milliseconds[command] - result.milliseconds[bare]
        )
    result.conclude()


def test_python_call_overhead(result):
    """The least time for one point, so that the kernels' own time and its noise are as small as they can be."""
    point = clouds()[:1, :1]
    call, artifact = ours(source("pointnet-lite"), point), read(compiled(source("pointnet-lite")))
    in_python, in_c = [], []
    for _ in range(5):
        in_python.append(1e3 * min(call.timed() for _ in range(2000)))
        in_c.append(time_in_c(artifact, clouds=point, runs=2000)["latency_ms"]["min"])
    assert min(in_python) > min(in_c) > 0
    result.milliseconds |= {"C, least": min(in_c), "Python, least": min(in_python)}
    result.at_most(10, "overhead, microseconds", 1e3 * (min(in_python) - min(in_c)))
    result.conclude()


@pytest.mark.parametrize("points, goal", [(1024, 20), (20_000, 100)])
def test_predict_overhead(points, goal, timed):
    """`predict` on raw scans, less `model(points)` on the very inputs that it makes of them."""
    model, scans = poem_runtime.load(compiled(source("pointnet-lite"))), clouds(points=points, count=16) * 1000
    inputs = [model.predict(scan).inputs for scan in scans]
    np.testing.assert_array_equal(model.predict(scans[0]).logits, model(inputs[0]))
    result = timed({"predict": Contender(model.predict, scans), "model(points)": Contender(model, inputs)})
    result.at_most(
        goal, "overhead, microseconds", 1e3 * (result.milliseconds["predict"] - result.milliseconds["model(points)"])
    )
    result.conclude()


def test_start_up(result, cloud_file):
    fresh = process(sys.executable, "-c", START_UP, compiled(source("pointnet")), cloud_file)
    assert float(fresh()) > 0
    result.at_most(50, "import, load and first answer, ms", 1e3 * statistics.median(float(fresh()) for _ in range(7)))
    result.conclude()


def test_compiling(result, tmp_path):
    """The whole command, from a checkpoint if there is one."""
    model = source("pointnet") if weights_of("pointnet") == "untrained" else weights_of("pointnet")
    start = time.perf_counter()
    process(Path(sys.executable).with_name("poem"), "compile", model, "-o", tmp_path / "model.poem")()
    result.at_most(30, "poem compile, seconds", time.perf_counter() - start)
    assert poem_runtime.load(tmp_path / "model.poem").self_test().passed
    result.conclude()


def test_standalone_program(timed, tmp_path, cloud_file):
    poem_compile.compile(source("pointnet")).save_standalone(tmp_path)
    program = process(tmp_path / "poem-run", "run", cloud_file)
    assert poem_runtime.load(compiled(source("pointnet"))).predict(np.load(cloud_file)).label in program.first_answer()
    timed({"poem-run run, whole process": program}, 0.2)
