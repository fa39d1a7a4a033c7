"""OFF, OBJ and STL. trimesh refuses OFF polygons of mixed size and spare bytes after an STL, and splits an OBJ's
vertices along its texture seams, so it reads only the text form of STL."""

import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from poem_runtime.clouds.cloud import Cloud, check_count, check_held, map_records, to_colors, triangulate
from poem_runtime.clouds.numerals import open_text, plain_numbers
from poem_runtime.errors import PoemError

STL_HEADER = 84
STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


def _plain_text(path: Path) -> str:
    with open_text(path) as file:
        return plain_numbers(file.read())


def read_off(path: Path) -> Cloud:
    lines = (line for raw in _plain_text(path).split("\n") if (line := raw.partition("#")[0].strip()))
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
    if not vertices:
        raise PoemError("there are no points")
    corners: list[str] = []
    sizes = []
    for number, line in enumerate(body[vertices : vertices + faces]):
        size, *words = line.split()
        if not 0 <= int(size) <= len(words):
            check_held(faces, number, "faces")
        sizes.append(int(size))
        corners += words[: int(size)]  # a colour may follow

    def triple(first: int) -> np.ndarray:
        return np.loadtxt(body[:vertices], usecols=range(first, first + 3), ndmin=2)

    return Cloud(
        triple(0),
        triple(3).astype(np.float32) if keyword[2] else None,
        to_colors(list(triple(6 if keyword[2] else 3).T)) if keyword[1] else None,
        faces=triangulate(np.array(corners, np.int64), np.array(sizes)),
    )


def read_obj(path: Path) -> Cloud:
    vertices: list[str] = []
    colors: list[str] = []
    normals: list[list[str]] = []
    normal_of: dict[int, int] = {}
    corners: list[int] = []
    sizes = []

    def position(index: str, defined: int) -> int:
        return int(index) + defined if index.startswith("-") else int(index) - 1

    for number, line in enumerate(_plain_text(path).replace("\\\n", " ").split("\n"), 1):
        keyword, *words = line.partition("#")[0].split() or [""]
        if keyword in ("v", "vn", "f") and len(words) < 3:
            raise PoemError(f"line {number} is cut short: {line.strip()[:60]!r}")
        if keyword == "v":
            vertices.append(" ".join(words[:3]))
            if len(words) >= 6:
                colors.append(" ".join(words[3:6]))
        elif keyword == "vn":
            normals.append(words[:3])
        elif keyword == "f":
            for vertex, *rest in (word.split("/") for word in words):
                corners.append(position(vertex, len(vertices)))
                if any(rest[1:]):
                    normal_of[corners[-1]] = position(rest[1], len(normals))
            sizes.append(len(words))
    if not vertices:
        raise PoemError("not an OBJ file, or an empty one: no line begins with 'v'")
    cloud = Cloud(np.loadtxt(vertices, ndmin=2), faces=triangulate(np.array(corners, np.int64), np.array(sizes)))
    if len(colors) == len(vertices):
        cloud = replace(cloud, colors=to_colors(list(np.loadtxt(colors, ndmin=2).T)))
    if normals and (normal_of or len(normals) == len(vertices)):
        rows = [normal_of.get(vertex, -1) for vertex in range(len(vertices))] if normal_of else range(len(vertices))
        cloud = replace(cloud, normals=np.array([*normals, ["0"] * 3], np.float32)[list(rows)])
    return cloud


def read_stl(path: Path) -> Cloud:
    with path.open("rb") as file:
        start = file.read(1024)
    claimed = int.from_bytes(start[80:STL_HEADER], "little")
    held, spare = divmod(path.stat().st_size - STL_HEADER, STL_TRIANGLE.itemsize)
    # Binary files may begin with "solid" too, but their count of triangles holds a zero byte or fits the size.
    if b"\0" not in start and (held, spare) != (claimed, 0):
        return _read_text_stl(path)
    check_held(max(claimed, 1), held, "triangles")
    check_count(held // 2, "vertices")
    triangles = map_records(path, STL_TRIANGLE, held, STL_HEADER)
    # A writer that streams may leave the count at zero. Other bytes after the triangles are padding or a note.
    if not claimed and spare:
        raise PoemError("not an STL file: the header counts no triangles, and the rest are not whole ones")
    if claimed and not spare and triangles["corners"][claimed:].any():
        raise PoemError(f"the header claims {claimed:,} triangles but the file holds {held:,}")
    return _join_corners(triangles["corners"][: claimed or held].reshape(-1, 3))


def _read_text_stl(path: Path) -> Cloud:
    from trimesh.exchange.stl import load_stl_ascii

    text = _plain_text(path).lower()
    if not text.lstrip().startswith("solid"):
        raise PoemError("not an STL file: it is text, and does not begin with 'solid'")
    if text.rfind("endsolid") <= text.rfind("endloop") or text.count("endloop") < text.count("outer loop"):
        raise PoemError("truncated: the last solid has no 'endsolid'")
    # Facet normals follow from the corners, and exporters print broken ones.
    loaded = load_stl_ascii(io.StringIO(re.sub(r"facet\s+normal.*", "", text)))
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
