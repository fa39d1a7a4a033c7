"""Time `read_cloud` beside each format's own library on large binary files: python bench/read_speed.py [POINTS]

Each reading is a process of its own. Times are CPU seconds, and both sides end with float64 coordinates.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import laspy
import numpy as np
import trimesh
from pypcd4 import Encoding, PointCloud

from poem_runtime import read_cloud

RUNS = 2
LIBRARIES = {
    ".npy": lambda path: np.load(path).astype(np.float64),
    ".bin": lambda path: np.fromfile(path, np.float32).reshape(-1, 4)[:, :3].astype(np.float64),
    ".ply": lambda path: trimesh.load(path, process=False).vertices,
    ".stl": lambda path: trimesh.load(path).vertices,
    ".pcd": lambda path: PointCloud.from_path(path).numpy(("x", "y", "z")).astype(np.float64),
    ".las": lambda path: laspy.read(path).xyz,
    ".laz": lambda path: laspy.read(path).xyz,
}


def write(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    table = rng.random((count, 4), np.float32) * 100
    xyz = table[:, :3]
    if path.suffix == ".npy":
        np.save(path, xyz)
    elif path.suffix == ".bin":
        table.tofile(path)
    elif path.suffix == ".ply":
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
    points = read_cloud(path).points if ours else LIBRARIES[path.suffix](path)
    return {"seconds": time.process_time() - start, "beyond": peak_bytes() - before - points.nbytes}


def main(count: int) -> None:
    print("| File | Size | Library | read_cloud | Time ratio | Memory beyond the points |\n" + "| --- " * 6 + "|")
    for name in ("a.npy", "a.bin", "a.ply", "a.pcd", "compressed.pcd", "a.las", "a.laz", "a.stl"):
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
    if len(sys.argv) == 3:
        print(json.dumps(measure(Path(sys.argv[2]), sys.argv[1] == "ours")))
    else:
        main(int(sys.argv[1]) if len(sys.argv) == 2 else 10_000_000)
