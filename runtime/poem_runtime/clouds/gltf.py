"""glTF and GLB through trimesh: the points and meshes of the scene, each placed by its node. The format has y up."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from trimesh.exchange.gltf import load_glb, load_gltf
from trimesh.resolvers import FilePathResolver

from poem_runtime.clouds.cloud import Cloud, check_count, check_held, to_colors
from poem_runtime.errors import PoemError

GLB_HEADER = 20
HARMLESS_EXTENSIONS = ("material", "texture", "light")
FAN = 6


def read_gltf(path: Path) -> Cloud:
    with path.open("rb") as file:
        start = file.read(GLB_HEADER)
        if is_binary := start.startswith(b"glTF"):
            check_held(int.from_bytes(start[8:12], "little"), path.stat().st_size, "bytes")
            _check_geometry(json.loads(file.read(min(int.from_bytes(start[12:16], "little"), path.stat().st_size))))
        else:
            _check_geometry(json.loads(start + file.read()))
        file.seek(0)
        try:
            scene = (load_glb if is_binary else load_gltf)(
                file, resolver=FilePathResolver(str(path)), skip_materials=True
            )
        except FileNotFoundError as error:
            raise PoemError(f"its buffer {error.filename or error} is missing") from error
        except AssertionError as error:
            raise PoemError("truncated: a buffer is shorter than the header claims") from error
    return _join(_placed(scene))


def _check_geometry(header: Any) -> None:
    """trimesh gives zeros for positions that it cannot decode, and passes over fans of triangles."""
    if not isinstance(header, dict) or "asset" not in header:
        raise PoemError("not a glTF file: it has no 'asset'")
    advice = "export it again as plain glTF, or as PLY"
    for name in header.get("extensionsRequired", ()):
        if not any(word in name for word in HARMLESS_EXTENSIONS):
            raise PoemError(f"it needs the extension {name[:60]}; {advice}")
    for accessor in header.get("accessors", ()):
        check_count(accessor["count"] // (6 if accessor["type"] == "SCALAR" else 1))  # six corners for each vertex
    for primitive in (primitive for mesh in header.get("meshes", ()) for primitive in mesh["primitives"]):
        positions = header["accessors"][primitive["attributes"]["POSITION"]]
        if "sparse" in positions or "bufferView" not in positions or primitive.get("mode") == FAN:
            raise PoemError(f"it has compressed or sparse positions, or fans of triangles; {advice}")


def _placed(scene: dict[str, Any]) -> list[tuple[dict[str, Any], np.ndarray]]:
    """Each use of a mesh or a set of points with its matrix, in the order of the file's meshes."""
    matrices: dict[str, np.ndarray] = {}
    uses: dict[str, list[np.ndarray]] = {name: [] for name in scene["geometry"]}
    for edge in scene["graph"]:  # a node comes after its parent
        matrices[edge["frame_to"]] = matrices.get(edge["frame_from"], np.eye(4)) @ edge["matrix"]
        if "geometry" in edge:
            uses[edge["geometry"]].append(matrices[edge["frame_to"]])
    if not any(uses.values()):
        uses = {name: [np.eye(4)] for name in uses}
    parts = scene["geometry"]
    return [(parts[name], matrix) for name in uses for matrix in uses[name] if "entities" not in parts[name]]


def _join(placed: list[tuple[dict[str, Any], np.ndarray]]) -> Cloud:
    if not placed:
        raise PoemError("there are no points")
    counts = [len(part["vertices"]) for part, _ in placed]
    check_count(sum(counts))

    def all_have(key: str) -> bool:
        return all(part.get(key) is not None for part, _ in placed)

    points = np.concatenate([part["vertices"] @ matrix[:3, :3].T + matrix[:3, 3] for part, matrix in placed])
    normals = colors = faces = None
    if all_have("vertex_normals"):
        # Under uneven scaling, normals follow the inverse transpose.
        normals = np.concatenate([part["vertex_normals"] @ np.linalg.pinv(matrix[:3, :3]) for part, matrix in placed])
        normals = np.nan_to_num(normals / np.linalg.norm(normals, axis=1, keepdims=True)).astype(np.float32)
    if all_have("vertex_colors"):
        colors = np.concatenate([to_colors(list(part["vertex_colors"].T[:3])) for part, _ in placed])
    # With faces only the surface is sampled, so loose points beside a mesh would be lost.
    if all_have("faces"):
        firsts = np.cumsum([0, *counts])
        faces = np.concatenate([part["faces"] + first for (part, _), first in zip(placed, firsts, strict=False)])
    return Cloud(points, normals, colors, faces=faces, up="y")
