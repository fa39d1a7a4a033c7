"""Small classified surveys, and the files that hold them."""

import laspy
import numpy as np

CORNER = np.array([651_200.0, 6_861_440.0, 96.0])


def las_file(path, points, classes=0, point_format=6, version=None, **fields):
    header = laspy.LasHeader(point_format=point_format, version=version)
    header.scales, header.offsets = [0.01] * 3, points.min(0).round() if len(points) else [0, 0, 0]
    las = laspy.LasData(header)
    las.x, las.y, las.z = points.T
    las.classification = np.broadcast_to(classes, len(points))
    for name, values in fields.items():
        las[name] = values
    path.parent.mkdir(parents=True, exist_ok=True)
    las.write(path)
    return path


def town(count, side=60.0, seed=0):
    """Points in map coordinates, to the centimetre, and their codes: ground (2), and flat roofs (6) 6 m above it."""
    rng = np.random.default_rng(seed)
    points = rng.random((count, 3)) * [side, side, 0.2]
    roofs = (points[:, :2] % 20 < 9).all(1)
    points[roofs, 2] += 6
    return CORNER + points.round(2), np.where(roofs, 6, 2)
