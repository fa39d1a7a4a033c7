"""The speed suite: `pytest bench`, with POEM_DATA naming the folder of real clouds. Prints a table and writes JSON."""

import json
import os
from dataclasses import asdict
from importlib.metadata import version

import pytest
import torch

from poem_runtime.files import write_atomically
from speed import artifacts
from speed.timing import Result, race

RESULTS = pytest.StashKey[list[Result]]()


def pytest_addoption(parser):
    parser.addoption("--results", default="build/bench.json", help="where to write the figures")
    parser.addoption("--seconds", type=float, default=3.0, help="for each comparison with the peers")
    parser.addoption("--survey-points", type=int, default=20_000_000, help="in the largest survey")
    parser.addoption(
        "--weights", action="append", default=[], metavar="NAME=CHECKPOINT", help="in place of a pretrained model"
    )


def pytest_configure(config):
    torch.set_num_threads(1)
    config.stash[RESULTS] = []
    artifacts.CHECKPOINTS.update(entry.split("=", 1) for entry in config.getoption("weights"))


@pytest.fixture
def result(request):
    row = Result(request.node.name.removeprefix("test_"))
    yield row
    if row.milliseconds or row.targets:
        request.config.stash[RESULTS].append(row)


@pytest.fixture
def timed(benchmark, result, pytestconfig):
    """Races the contenders for a share of --seconds, and gives the result with their times filled in."""

    def run(contenders, share=1.0, **about):
        result.about |= about
        result.milliseconds |= race(benchmark, contenders, share * pytestconfig.getoption("seconds"))
        benchmark.extra_info.update(result.about, milliseconds=result.milliseconds, targets=result.targets)
        return result

    return run


def pytest_terminal_summary(terminalreporter, config):
    if not (results := config.stash[RESULTS]):
        return
    terminalreporter.section("median milliseconds, and multiples of each row's first")
    for row in results:
        about = ", ".join(f"{key} {value}" for key, value in row.about.items())
        terminalreporter.line(f"{row.name}  {about}", bold=True)
        first = next(iter(row.milliseconds.values()), None)
        for name, milliseconds in row.milliseconds.items():
            terminalreporter.line(f"    {name:44}{milliseconds:12.3f}{milliseconds / first:10.2f}x")
        for target in row.targets:
            text = f"    {'met' if target['met'] else 'MISSED':7}{target['what']}: {target['value']:.3g}"
            terminalreporter.line(f"{text} ({target['goal']})", green=target["met"], red=not target["met"])
    machine = config._benchmarksession.get_machine_info()
    document = {
        "cpu": machine["cpu"].get("brand_raw", machine["machine"]),
        "load_average": os.getloadavg()[1],
        "versions": {name: version(name) for name in ("onnxruntime", "openvino", "torch", "apache-tvm", "scipy")},
        "results": [asdict(row) for row in results],
    }
    write_atomically(config.getoption("results"), json.dumps(document, indent=1).encode() + b"\n")
    terminalreporter.line(f"{document['cpu']}; written to {config.getoption('results')}")
