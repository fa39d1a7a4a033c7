"""A master, the node and a sensor, for the system's Python, which has rospy. Takes the node and a folder.

It publishes a broken sweep and then the folder's sweep.bin, and leaves the answers in answers.json and labelled.bin.
"""

import copy
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import rosgraph
import rospy
from sensor_msgs.msg import PointCloud2, PointField
from visualization_msgs.msg import MarkerArray

node, folder = sys.argv[1], Path(sys.argv[2])
with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    port = probe.getsockname()[1]
os.environ["ROS_MASTER_URI"] = f"http://127.0.0.1:{port}"


def wait_for(condition, act=lambda: None):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        act()
        time.sleep(0.1)


started = [subprocess.Popen(["rosmaster", "--core", "-p", str(port)])]
try:
    wait_for(rosgraph.is_master_online)
    with (folder / "node.log").open("w") as log:
        started.append(subprocess.Popen([node, "points:=/lidar", "_max_points:=5000"], stderr=log))
    rospy.init_node("sensor", disable_signals=True)
    clouds, arrays = [], []
    rospy.Subscriber("/labelled", PointCloud2, clouds.append)
    rospy.Subscriber("/boxes", MarkerArray, arrays.append)
    lidar = rospy.Publisher("/lidar", PointCloud2, queue_size=1)
    # PCL's PointXYZI, in two rows with a gap after each.
    fields = [PointField(name, at, PointField.FLOAT32, 1) for name, at in zip("xyz", (0, 4, 8), strict=True)]
    sweep = PointCloud2(fields=[*fields, PointField("intensity", 16, PointField.FLOAT32, 1)], height=2, point_step=32)
    sweep.data, sweep.header.frame_id = (folder / "sweep.bin").read_bytes(), "velodyne"
    sweep.row_step = len(sweep.data) // 2
    sweep.width = sweep.row_step // 32 - 1
    broken = copy.copy(sweep)
    broken.data = sweep.data[:100]
    wait_for(lambda: "fewer bytes" in (folder / "node.log").read_text(), lambda: lidar.publish(broken))
    wait_for(lambda: clouds and arrays, lambda: lidar.publish(sweep))
    boxes = [
        [
            box.ns,
            *(getattr(part, axis) for part in (box.pose.position, box.scale) for axis in "xyz"),
            box.pose.orientation.z,
        ]
        for box in arrays[0].markers[1:]
    ]
    offsets = {field.name: field.offset for field in clouds[0].fields}
    answers = {"boxes": boxes, "offsets": offsets, "frame": arrays[0].markers[1].header.frame_id}
    (folder / "answers.json").write_text(json.dumps(answers))
    (folder / "labelled.bin").write_bytes(clouds[0].data)
finally:
    rospy.signal_shutdown("done")
    for process in started:
        process.kill()
        process.wait()
