"""PLY, on NumPy. trimesh refuses binary files with faces of mixed size, and plyfile is under the GPL."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from poem_runtime.clouds.cloud import (
    Cloud,
    check_count,
    check_held,
    field_blocks,
    from_fields,
    map_records,
    named_fields,
    triangulate,
)
from poem_runtime.clouds.numerals import parse_rows, plain_numbers
from poem_runtime.errors import PoemError

MAX_HEADER_BYTES = 1 << 20
BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
TYPES |= {"double": "f8", "half": "f2", "bool": "u1", "byte": "u1", "ubyte": "u1"}
CORNER_LISTS = ("vertex_indices", "vertex_index")
PLURALS = {"vertex": "vertices", "face": "faces"}


@dataclass
class _Element:
    name: str
    count: int
    types: dict[str, np.dtype] = field(default_factory=dict)
    length_types: dict[str, np.dtype] = field(default_factory=dict)  # for the properties that are lists

    @property
    def plural(self) -> str:
        return PLURALS.get(self.name, f"{self.name} records")

    def new_name(self, words: list[str]) -> str:
        """A key for the next property. Exporters put spaces in names, and repeat them; the first of a name counts."""
        name = "_".join(words)
        if name in self.types and name in ("x", "y", "z"):
            raise PoemError(f"the header has more than one property {name}")
        return f"{name} {len(self.types)}" if name in self.types else name


# A property's values; a list's lengths are under its name followed by this.
_Columns = dict[str, np.ndarray]
LENGTHS = " lengths"


def read_ply(path: Path) -> Cloud:
    found = _read_elements(path)
    cloud = from_fields(found["vertex"])
    faces = found.get("face", {})
    for name in CORNER_LISTS:
        if name + LENGTHS in faces:
            return replace(cloud, faces=triangulate(faces[name].astype(np.int32).ravel(), faces[name + LENGTHS]))
    return cloud


def ply_blocks(path: Path) -> Iterator[Cloud]:
    return field_blocks(_read_elements(path)["vertex"])


def _read_elements(path: Path) -> dict[str, _Columns]:
    with path.open("rb") as file:
        is_text, elements = _read_header(file)
        while elements and not (elements[-1].name in PLURALS and elements[-1].count):
            elements.pop()
        found = {e.name: _read_text(file, e) if is_text else _read_binary(path, file, e) for e in elements if e.count}
    if "vertex" not in found:
        raise PoemError("there are no points")
    return found


def _read_header(file: BinaryIO) -> tuple[bool, list[_Element]]:
    if file.readline(16).decode("utf-8-sig", "replace").strip().lower() != "ply":
        raise PoemError("not a PLY file: the first line is not 'ply'")
    encoding = ""
    elements: list[_Element] = []

    def dtype(name: str) -> np.dtype:
        if encoding not in BYTE_ORDERS:
            raise PoemError(f"unknown PLY format {encoding!r}")
        if name not in TYPES and not name.startswith(("int", "uint", "float")):
            raise PoemError(f"unknown PLY type {name!r}")
        return np.dtype(BYTE_ORDERS[encoding] + np.dtype(TYPES.get(name, name)).str[1:])

    while file.tell() < MAX_HEADER_BYTES and (line := file.readline(MAX_HEADER_BYTES)):
        match line.decode("latin-1").lower().split():
            case ["end_header"]:
                return encoding == "ascii", elements
            case ["format", name, *_]:
                encoding = name
            case ["element", name, count]:
                elements.append(_Element(name, int(count)))
                # A closed mesh has two faces for each vertex.
                check_count(int(count) // (2 if name == "face" else 1), elements[-1].plural)
            case ["property", "list", length_type, item_type, *words] if elements and words:
                name = elements[-1].new_name(words)
                elements[-1].types[name], elements[-1].length_types[name] = dtype(item_type), dtype(length_type)
            case ["property", item_type, *words] if elements and words:
                elements[-1].types[elements[-1].new_name(words)] = dtype(item_type)
            case ["element" | "property", *_]:
                raise PoemError(f"cannot read the header line {line.decode('latin-1').strip()[:60]!r}")
    raise PoemError("truncated: the header has no end_header line")


def _read_text(file: BinaryIO, element: _Element) -> _Columns:
    lines = islice((line.decode("latin-1") for line in file if not line.isspace()), element.count)
    blocks = []
    while block := list(islice(lines, 1 << 16)):
        if not block[-1].endswith("\n") and len(block[-1].split()) < len(element.types):
            block.pop()
        if block:
            blocks.append(_split_lists(block, element) if element.length_types else _split_scalars(block, element))
    first = next(iter(element.types))
    held = sum(len(block.get(first + LENGTHS, block[first])) for block in blocks)
    check_held(element.count, held, element.plural)
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _split_scalars(lines: list[str], element: _Element) -> _Columns:
    table = parse_rows(lines)
    if table.shape[1] != len(element.types):
        raise PoemError(f"{element.plural} have {table.shape[1]} values, but the header names {len(element.types)}")
    # Text often has more digits than its declared float holds, and map coordinates need them all.
    return {
        name: column if dtype.kind == "f" else column.astype(dtype)
        for (name, dtype), column in zip(element.types.items(), table.T, strict=True)
    }


def _split_lists(lines: list[str], element: _Element) -> _Columns:
    values: dict[str, list] = {name: [] for name in [*element.types, *(n + LENGTHS for n in element.length_types)]}
    for line in plain_numbers("".join(lines)).splitlines():
        words, at = line.split(), 0
        for name in element.types:
            length = 1
            if name in element.length_types:
                length, at = int(words[at]), at + 1
                values[name + LENGTHS].append(length)
            if not 0 <= length <= len(words) - at:
                raise PoemError(f"truncated: one of the {element.plural} lacks values of {name}")
            values[name] += words[at : at + length]
            at += length
    return {name: np.array(column, np.float64) for name, column in values.items()}


def _read_binary(path: Path, file: BinaryIO, element: _Element) -> _Columns:
    """Map the records as if each had the first one's list lengths, and walk through them if that proves false."""
    start = file.tell()
    remaining = path.stat().st_size - start
    smallest = sum(element.length_types.get(name, dtype).itemsize for name, dtype in element.types.items())
    check_held(element.count, remaining // max(smallest, 1), element.plural)
    first = _walk(file, replace(element, count=1), start + remaining)
    layout: list[tuple] = []
    for name, dtype in element.types.items():
        if name in element.length_types:
            layout += [(name + LENGTHS, element.length_types[name]), (name, dtype, first[name].shape)]
        else:
            layout.append((name, dtype))
    record = np.dtype(layout)
    if element.count * record.itemsize <= remaining:
        columns = named_fields(map_records(path, record, element.count, start))
        if all((columns[name + LENGTHS] == len(first[name])).all() for name in element.length_types):
            file.seek(start + element.count * record.itemsize)
            return columns
    file.seek(start)
    return _walk(file, element, start + remaining)


def _walk(file: BinaryIO, element: _Element, end: int) -> _Columns:
    types = element.types | {name + LENGTHS: dtype for name, dtype in element.length_types.items()}
    data = {name: bytearray() for name in types}
    lengths = {name: struct.Struct(t.byteorder.replace("|", "=") + t.char) for name, t in element.length_types.items()}
    left = end - file.tell()

    def take(name: str, count: int, record: int) -> bytes:
        nonlocal left
        size = count * types[name].itemsize
        if not 0 <= size <= left:
            check_held(element.count, record, element.plural)
        left -= size
        data[name] += (chunk := file.read(size))
        return chunk

    for record in range(element.count):
        for name in element.types:
            take(name, lengths[name].unpack(take(name + LENGTHS, 1, record))[0] if name in lengths else 1, record)
    return {name: np.frombuffer(data[name], dtype) for name, dtype in types.items()}
