"""OFF, OBJ and STL through trimesh's loaders, with the checks that they leave out."""

import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from trimesh.exchange.obj import load_obj
from trimesh.exchange.off import load_off
from trimesh.exchange.stl import load_stl_ascii, load_stl_binary

from poem_runtime.clouds.cloud import Cloud, check_count, check_held, to_colors
from poem_runtime.clouds.text import open_text
from poem_runtime.errors import PoemError

STL_HEADER, STL_TRIANGLE = 84, 50


def read_off(path: Path) -> Cloud:
    with open_text(path) as file:
        lines = (line for raw in file if (line := raw.partition("#")[0].strip()))
        # ModelNet glues the counts to the keyword: "OFF700 664 0".
        keyword = re.fullmatch(r"(?:ST)?(C?)(N?)OFF\s*(.*)", next(lines, ""), re.IGNORECASE)
        if not keyword:
            raise PoemError("not an OFF file: it does not begin with 'OFF'")
        counts = (keyword[3] or next(lines, "")).split()
        if len(counts) < 2:
            raise PoemError("truncated: the vertex and face counts are missing")
        vertices, faces = int(counts[0]), int(counts[1])
        check_count(vertices, "vertices")
        body = list(lines)
    check_held(vertices, len(body), "vertices")
    check_held(faces, len(body) - vertices, "faces")
    if faces and len(last := body[vertices + faces - 1].split()) <= int(last[0]):
        check_held(faces, faces - 1, "faces")
    if not vertices:
        raise PoemError("there are no points")
    mesh = load_off(io.StringIO("\n".join(["OFF", f"{vertices} {faces} 0", *body])))
    cloud = Cloud(mesh["vertices"], faces=mesh["faces"])
    if keyword[2]:
        cloud = replace(cloud, normals=np.loadtxt(body[:vertices], np.float32, usecols=(3, 4, 5), ndmin=2))
    if keyword[1]:
        columns = range(6, 9) if keyword[2] else range(3, 6)
        cloud = replace(cloud, colors=to_colors(list(np.loadtxt(body[:vertices], usecols=columns, ndmin=2).T)))
    return cloud


def read_obj(path: Path) -> Cloud:
    """trimesh splits vertices along texture seams and between materials, so it is given the bare geometry."""
    vertices: list[str] = []
    faces: list[str] = []
    normals: list[list[str]] = []
    normal_of: dict[int, int] = {}
    highest = 0

    def position(index: str, defined: int) -> int:
        return int(index) + defined if index.startswith("-") else int(index) - 1

    with open_text(path) as file:
        lines = file.read().replace("\\\n", " ").split("\n")
    for number, line in enumerate(lines, 1):
        keyword, *words = line.partition("#")[0].split() or [""]
        if keyword in ("v", "vn", "f") and len(words) < 3:
            raise PoemError(f"line {number} is cut short: {line.strip()[:60]!r}")
        if keyword == "v":
            vertices.append(" ".join(["v", *words[: 6 if len(words) >= 6 else 3]]))
        elif keyword == "vn":
            normals.append(words[:3])
        elif keyword == "f":
            corners = [(position(c[0], len(vertices)), c[2:]) for c in (word.split("/") for word in words)]
            normal_of.update((vertex, position(rest[0], len(normals))) for vertex, rest in corners if any(rest))
            if min(corners)[0] < 0:
                raise PoemError(f"the face on line {number} uses a vertex that is not in the file")
            highest = max(highest, max(corners)[0])
            faces.append(" ".join(["f", *(str(vertex + 1) for vertex, _ in corners)]))
    if not vertices:
        raise PoemError("not an OBJ file, or an empty one: no line begins with 'v'")
    if highest >= len(vertices):
        raise PoemError(f"a face uses a vertex that is not among the {len(vertices):,} in the file")
    loaded = load_obj(io.StringIO("\n".join(vertices + faces)), maintain_order=True, skip_materials=True)
    mesh = next(iter(loaded["geometry"].values())) if faces else loaded
    if np.shape(mesh["vertices"]) != (len(vertices), 3):
        raise PoemError("a vertex has a coordinate that is not a number")
    cloud = Cloud(np.array(mesh["vertices"], np.float64), faces=mesh.get("faces"))
    if mesh.get("vertex_colors") is not None:
        cloud = replace(cloud, colors=to_colors(list(mesh["vertex_colors"].T[:3])))
    if normals and (normal_of or len(normals) == len(vertices)):
        rows = [normal_of.get(vertex, -1) for vertex in range(len(vertices))] if normal_of else range(len(vertices))
        cloud = replace(cloud, normals=np.array([*normals, ["0"] * 3], np.float32)[list(rows)])
    return cloud


def read_stl(path: Path) -> Cloud:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(1024)
        triangles = int.from_bytes(start[80:STL_HEADER], "little")
        file.seek(max(0, size - 1024))
        end = file.read()
        file.seek(0)
        # Binary files may begin with "solid" too, but their count of triangles holds a zero byte or fits the size.
        if b"\0" in start or size == STL_HEADER + STL_TRIANGLE * triangles:
            check_held(max(triangles, 1), (size - STL_HEADER) // STL_TRIANGLE, "triangles")
            check_count(triangles // 2, "vertices")
            if size != STL_HEADER + STL_TRIANGLE * triangles:
                raise PoemError(f"not an STL file: {size:,} bytes do not fit the header's {triangles:,} triangles")
            return _join_corners(load_stl_binary(file)["vertices"])
    if not start.decode("utf-8-sig", "replace").lstrip().lower().startswith("solid"):
        raise PoemError("not an STL file: it is text, and does not begin with 'solid'")
    if b"endsolid" not in end.lower().rpartition(b"vertex ")[2]:
        raise PoemError("truncated: the last solid has no 'endsolid'")
    with open_text(path) as text:
        # Facet normals follow from the corners, and exporters print broken ones such as "-1.#IND00".
        loaded = load_stl_ascii(io.StringIO(re.sub(r"(?i)facet\s+normal.*", "", text.read())))
    solids = loaded["geometry"].values() if "geometry" in loaded else [loaded]
    return _join_corners(np.concatenate([np.empty((0, 3)), *(solid["vertices"] for solid in solids)]))


def _join_corners(corners: np.ndarray) -> Cloud:
    """STL repeats a vertex in every triangle that uses it. The distinct positions come out sorted."""
    order = np.lexsort(corners.T[::-1])
    is_new = np.zeros(len(corners), bool)
    is_new[:1] = True
    for column in corners.T:
        ordered = column[order]
        is_new[1:] |= ordered[1:] != ordered[:-1]
    faces = np.empty(len(corners), np.int32)
    faces[order] = np.cumsum(is_new, dtype=np.int32) - 1
    return Cloud(corners[order[is_new]].astype(np.float64), faces=faces.reshape(-1, 3))
