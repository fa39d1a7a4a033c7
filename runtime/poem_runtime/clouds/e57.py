"""E57 through libE57Format: every scan in the file, each moved by its pose."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pye57 import E57, ScanHeader, libe57
from pye57.utils import convert_spherical_to_cartesian
from pyquaternion import Quaternion

from poem_runtime.clouds.cloud import Cloud, check_count, check_held, side_by_side, to_colors
from poem_runtime.errors import PoemError

POINTS_AT_ONCE = 1 << 15
AXES = {
    "cartesian": ("cartesianX", "cartesianY", "cartesianZ"),
    "spherical": ("sphericalRange", "sphericalAzimuth", "sphericalElevation"),
}
CHANNELS = {
    "normals": ("nor:normalX", "nor:normalY", "nor:normalZ"),
    "colors": ("colorRed", "colorGreen", "colorBlue"),
    "intensity": ("intensity",),
}


def read_e57(path: Path) -> Cloud:
    try:
        with E57(str(path)) as file:
            scans = [scan for index in range(file.scan_count) if (scan := file.get_header(index)).point_count]
            check_count(count := sum(scan.point_count for scan in scans))
            check_held(count, 8 * path.stat().st_size)  # a point takes a bit at the least
            return _read_scans(file, scans, count)
    except libe57.E57Exception as error:
        raise PoemError(f"not an E57 file, or a damaged one ({str(error).strip().splitlines()[0][:120]})") from error


def _read_scans(file: E57, scans: list[ScanHeader], count: int) -> Cloud:
    shared = {key: names for key, names in CHANNELS.items() if all(set(names) <= set(s.point_fields) for s in scans)}
    points = np.empty((count, 3))
    channels = {key: np.empty((count, len(names)), np.float32) for key, names in shared.items()}
    held = withheld = 0
    for scan in scans:
        system = next((system for system, names in AXES.items() if set(names) <= set(scan.point_fields)), None)
        if system is None:
            raise PoemError("a scan has neither Cartesian nor spherical coordinates")
        flags = [name for name in scan.point_fields if name == f"{system}InvalidState"]
        rotation, translation = _pose(scan)
        for block in _blocks(file, scan, [*AXES[system], *flags, *(n for names in shared.values() for n in names)]):
            local = side_by_side([block[name] for name in AXES[system]], np.float64)
            rows = slice(held, held := held + len(local))
            local = convert_spherical_to_cartesian(local) if system == "spherical" else local
            points[rows] = local @ rotation.T + translation
            for key, names in shared.items():
                values = side_by_side([block[name] for name in names], np.float32)
                channels[key][rows] = values @ rotation.T if key == "normals" else values
            for name in flags:
                points[rows][block[name] != 0] = np.nan
                withheld += int(np.count_nonzero(block[name]))
    check_held(count, held)
    colors, intensity = channels.get("colors"), channels.get("intensity")
    return Cloud(
        points,
        channels.get("normals"),
        None if colors is None else to_colors(list(colors.T)),
        None if intensity is None else intensity[:, 0],
        up="z",
        withheld=withheld,
    )


def _pose(scan: ScanHeader) -> tuple[np.ndarray, np.ndarray]:
    """pye57 takes a pose's numbers in the file's order, which is free, so they are looked up by name."""

    def numbers(part: str, names: str, default: list[float]) -> list[float]:
        is_given = scan.has_pose() and scan.pose.isDefined(part)
        return [scan.pose[part][name].value() for name in names] if is_given else default

    rotation = Quaternion(numbers("rotation", "wxyz", [1, 0, 0, 0]))
    return rotation.rotation_matrix, np.array(numbers("translation", "xyz", [0, 0, 0]))


def _blocks(file: E57, scan: ScanHeader, names: list[str]) -> Iterator[dict[str, np.ndarray]]:
    """Every field as doubles: pye57's own buffers hold a whole scan at once, and no 16-bit colours."""
    arrays = {name: np.empty(POINTS_AT_ONCE) for name in names}
    buffers = libe57.VectorSourceDestBuffer()
    for name, array in arrays.items():
        buffers.append(libe57.SourceDestBuffer(file.image_file, name, array, POINTS_AT_ONCE, True, True))
    reader = scan.points.reader(buffers)
    try:
        while count := reader.read():
            yield {name: array[:count] for name, array in arrays.items()}
    finally:
        reader.close()
