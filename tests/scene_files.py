"""Small classified surveys, the files that hold them, and small models that label them."""

import json
from functools import cache

import laspy
import numpy as np
from onnx import TensorProto, helper, numpy_helper

import poem_compile
from poem_runtime.format.description import Description, Preprocessing, Scene

NAMES = ("ground", "building", "car", "shrub", "water", "bridge")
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


def scene_description(frame="map", channels=(), **scene):
    sizes = {"sensor": {}, "map": {"grid": 4.0, "reach": 8.0}, "blocks": {"grid": 10.0}}[frame]
    steps = Preprocessing(96, channels=channels, scales=tuple(64.0 if c == "intensity" else 1.0 for c in channels))
    scene = Scene(**{"codes": (2, 6, 1, 3, 9, 17), "frame": frame, **sizes, **scene})
    return Description("scene", "segment", NAMES, preprocessing=steps, scene=scene)


def linear_graph(description):
    """Each point's scores from its own numbers. With an intensity, the label is the nearest of 0, 64, ... 320 to it."""
    width, classes = description.preprocessing.width, np.arange(6)
    weights, biases = np.random.default_rng(0).integers(-8, 9, (width, 6)) / 8, classes / 64
    if width > 3:
        weights[:], weights[3], biases = 0, classes, -(classes**2) / 2
    nodes = [helper.make_node("MatMul", ["points", "w"], ["p"]), helper.make_node("Add", ["p", "b"], ["scores"])]
    constants = [numpy_helper.from_array(np.float32(v), k) for k, v in {"w": weights, "b": biases}.items()]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", "count", size])]
        for name, size in (("points", width), ("scores", 6))
    ]
    graph = helper.make_graph(nodes, "linear", *ends, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    helper.set_model_props(model, {"poem.description": json.dumps(description.to_json())})
    return model


@cache
def linear_model(description, target="host"):
    return poem_compile.compile(linear_graph(description), target)


def by_intensity(frame="map", **scene):
    """A model that answers label k for an intensity of 64 k."""
    return linear_model(scene_description(frame, ("intensity", "returns"), **scene))


def neighbourly(clouds, categories):
    """Scores that change with any point within two squares of 4 m, and with the exact place inside a square."""
    points = clouds[0].astype(np.float64)
    squares = np.floor(points[:, :2] / 4).astype(int)
    keys, own = np.unique(squares @ [1, 1 << 20], return_inverse=True)
    sums = np.bincount(own, (points % 4).sum(1) * 1024)
    total = np.zeros(len(keys))
    for step in (column + (row << 20) for column in range(-2, 3) for row in range(-2, 3)):
        at = np.searchsorted(keys, keys + step).clip(max=len(keys) - 1)
        total += np.where(keys[at] == keys + step, sums[at], 0)
    return np.eye(6, dtype=np.float32)[total[own].astype(int) % 6][None]
