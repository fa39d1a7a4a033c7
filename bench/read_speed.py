"""Time `read_cloud` beside each format's own library on large files: python bench/read_speed.py [POINTS [NAME...]]

Each reading is a process of its own. Times are CPU seconds, and both sides end with float64 coordinates.
Text files hold a tenth of the points. Recordings are in frames of 100,000 points, of which none is kept.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import laspy
import numpy as np
import pye57
import trimesh
from mcap.reader import make_reader
from pypcd4 import Encoding, PointCloud
from rosbags.highlevel import AnyReader

from poem_runtime import read_cloud, read_recording

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from recorded import CLOUD_TYPE, ROS1, ROS2, XYZI, recording_of, records_of

RUNS = 2
FRAME_POINTS = 100_000
NAMES = "a.npy a.npz a.bin a.ply a.pcd compressed.pcd a.las a.laz a.e57 a.glb a.stl a.csv a.ptx drive.bag drive.mcap"
AXES = ("cartesianX", "cartesianY", "cartesianZ")


def e57_points(path: Path) -> np.ndarray:
    scan = pye57.E57(str(path)).read_scan(0, ignore_missing_fields=True)
    return np.column_stack([scan[axis] for axis in AXES])


def frame_points(message) -> np.ndarray:
    records = message.data.view(XYZI)
    return np.column_stack([records[axis] for axis in "xyz"]).astype(np.float64)


def last_of_bag(path: Path) -> np.ndarray:
    with AnyReader([path]) as reader:
        for _, _, data in reader.messages([found for found in reader.connections if found.msgtype == CLOUD_TYPE]):
            points = frame_points(ROS1.deserialize_ros1(data, CLOUD_TYPE))
    return points


def last_of_mcap(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        for _, _, message in make_reader(file).iter_messages(["/points"]):
            points = frame_points(ROS2.deserialize_cdr(message.data, CLOUD_TYPE))
    return points


def our_points(path: Path) -> np.ndarray:
    if path.stem != "drive":
        return read_cloud(path).points
    for frame in read_recording(path):
        points = frame.cloud.points
    return points


LIBRARIES = {
    ".npy": lambda path: np.load(path).astype(np.float64),
    ".npz": lambda path: np.load(path)["points"].astype(np.float64),
    ".bin": lambda path: np.fromfile(path, np.float32).reshape(-1, 4)[:, :3].astype(np.float64),
    ".ply": lambda path: trimesh.load(path, process=False).vertices,
    ".stl": lambda path: trimesh.load(path).vertices,
    ".glb": lambda path: trimesh.load(path, process=False).dump()[0].vertices,
    ".pcd": lambda path: PointCloud.from_path(path).numpy(("x", "y", "z")).astype(np.float64),
    ".las": lambda path: laspy.read(path).xyz,
    ".laz": lambda path: laspy.read(path).xyz,
    ".e57": e57_points,
    ".csv": lambda path: np.loadtxt(path, delimiter=",", skiprows=1)[:, :3].copy(),
    ".ptx": lambda path: np.loadtxt(path, skiprows=10)[:, :3].copy(),
    ".bag": last_of_bag,
    ".mcap": last_of_mcap,
}


def write(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    table = rng.random((count, 4), np.float32) * np.float32([100, 100, 100, 1])
    xyz = table[:, :3]
    if path.suffix == ".npy":
        np.save(path, xyz)
    elif path.suffix == ".bin":
        table.tofile(path)
    elif path.suffix == ".npz":
        np.savez(path, points=xyz)
    elif path.suffix == ".e57":
        with pye57.E57(str(path), "w") as file:
            file.write_scan_raw(dict(zip(AXES, xyz.T.astype(np.float64), strict=True)))
    elif path.suffix == ".csv":
        np.savetxt(path, table[: count // 10], "%.4f", ",", header="x,y,z,intensity", comments="")
    elif path.suffix == ".ptx":
        header = f"{count // 10}\n1\n0 0 0\n1 0 0\n0 1 0\n0 0 1\n1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1"
        np.savetxt(path, table[: count // 10], "%.4f", header=header, comments="")
    elif path.stem == "drive":
        recording_of(path.parent, path.suffix[1:], np.array_split(records_of(xyz), max(1, count // FRAME_POINTS)))
    elif path.suffix in (".ply", ".glb"):
        trimesh.PointCloud(xyz, rng.integers(0, 256, (count, 4), np.uint8)).export(path)
    elif path.suffix == ".stl":
        # A strip, so that triangles share their corners as a real mesh's do.
        corners = xyz[np.arange(count // 3)[:, None] + np.arange(3)]
        records = np.zeros(len(corners), [("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("spare", "<u2")])
        records["corners"] = corners
        path.write_bytes(bytes(80) + len(records).to_bytes(4, "little") + records.tobytes())
    elif path.suffix == ".pcd":
        encoding = Encoding.BINARY_COMPRESSED if "compressed" in path.name else Encoding.BINARY
        PointCloud.from_xyzi_points(table.round(1)).save(path, encoding)
    else:
        scan = laspy.create(point_format=3)
        scan.x, scan.y, scan.z = xyz.T
        scan.write(path)


def peak_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def measure(path: Path, ours: bool) -> dict[str, float]:
    before, start = peak_bytes(), time.process_time()
    points = our_points(path) if ours else LIBRARIES[path.suffix](path)
    return {"seconds": time.process_time() - start, "beyond": peak_bytes() - before - points.nbytes}


def main(count: int, names: list[str]) -> None:
    print("| File | Size | Library | read_cloud | Time ratio | Memory beyond the points |\n" + "| --- " * 6 + "|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, name)
            write(path, count)
            library, ours = (
                min(
                    (json.loads(subprocess.check_output([sys.executable, __file__, side, path])) for _ in range(RUNS)),
                    key=lambda result: result["seconds"],
                )
                for side in ("library", "ours")
            )
            size = path.stat().st_size
        print(
            f"| {name.removeprefix('a')} | {size / 1e6:.0f} MB | {library['seconds']:.2f} s | {ours['seconds']:.2f} s "
            f"| {ours['seconds'] / library['seconds']:.1f}x | {ours['beyond'] / size:.1f}x the file |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] in (["library"], ["ours"]):
        print(json.dumps(measure(Path(sys.argv[2]), sys.argv[1] == "ours")))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 10_000_000, sys.argv[2:] or NAMES.split())
