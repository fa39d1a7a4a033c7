"""A scene model outside Python: poem-run on each architecture, and the ROS node."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import poem_compile
from poem_runtime import load
from scene_files import CORNER, linear_graph, linear_model, scene_description, town
from tiny_models import require

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("frame", "target", "emulator"), [("map", "armv7", "qemu-arm"), ("blocks", "pi4", "qemu-aarch64")]
)
def test_poem_run_covers_a_scan_as_python_does(tmp_path, frame, target, emulator):
    description, (points, _) = scene_description(frame, countable=(2,)), town(3000, 40)
    points[::50] = np.nan
    np.save(tmp_path / "scan.npy", points)
    linear_model(description, target).save_standalone(tmp_path)
    (found,) = json.loads(call(require(emulator), tmp_path / "poem-run", "run", tmp_path / "scan.npy", "--json"))
    expected = load(linear_model(scene_description(frame))).predict(points)
    assert (found["labels"], found["dropped"]) == (expected.labels.tolist(), 60)
    assert len(set(found["labels"])) > 2


def test_the_ros_node_publishes_labels_and_boxes(tmp_path):
    require("rosmaster")
    description = scene_description("sensor", ("intensity", "returns"), countable=(2, 3))
    artifact = poem_compile.compile(linear_graph(description), name="model")
    artifact.save_standalone(tmp_path / "model")
    call(require("cmake"), "-S", ROOT / "examples/ros", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={tmp_path / 'model'}")
    call("cmake", "--build", tmp_path)

    points, _ = town(4000, 30)
    table = np.c_[points - CORNER, 128 * (points[:, 2] > CORNER[2] + 3)].astype(np.float32)
    table[:, :2] *= 0.3
    table[::100, :3] = 0
    records = np.full((2, 2001, 8), 7, np.float32)
    records[:, :2000, [0, 1, 2, 4]] = table.reshape(2, 2000, 4)
    records.tofile(tmp_path / "sweep.bin")
    environment = {"PATH": os.defpath, "ROS_IP": "127.0.0.1", "ROS_HOME": str(tmp_path), "HOME": str(tmp_path)}
    sensor = "/usr/bin/python3", Path(__file__).with_name("ros_sensor.py"), tmp_path / "poem_scene", tmp_path
    call(*loopback_alone(), *sensor, env=environment)

    expected, answers = load(artifact).predict(table, objects=True), json.loads((tmp_path / "answers.json").read_text())
    labelled = np.fromfile(tmp_path / "labelled.bin", np.int32).reshape(4000, 10)
    assert (answers["offsets"]["label"], answers["offsets"]["object"], answers["frame"]) == (32, 36, "velodyne")
    assert_array_equal(labelled[:, :8].view(np.float32), records[:, :2000].reshape(-1, 8))
    assert_array_equal(labelled[:, 8:].T, [np.array([*description.scene.codes, 0])[expected.labels], expected.members])
    assert [box[0] for box in answers["boxes"]] == ["car"] * 4
    boxes = [[*one.centre, *one.size, np.sin(one.heading / 2)] for one in expected.objects]
    assert_allclose([box[1:] for box in answers["boxes"]], boxes)


def loopback_alone():
    """A network of the test's own, since roscpp's XML-RPC port listens on every interface whatever ROS_IP says."""
    prefix = [require("unshare"), "-rn", "sh", "-c", f'{require("ip")} link set lo up && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no private network, which keeps the node on loopback")
    return prefix
