"""PCD through pypcd4, after checking the header's claims against the file."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pypcd4 import Encoding, MetaData, PointCloud

from poem_runtime.clouds.cloud import (
    Cloud,
    check_count,
    check_held,
    field_blocks,
    from_fields,
    is_whole,
    map_records,
    named_fields,
    unpack_colors,
)
from poem_runtime.clouds.numerals import LINES_AT_ONCE, parse_rows
from poem_runtime.errors import PoemError

MAX_HEADER_LINES = 1000
MAX_LZF_RATIO = 88  # three bytes stand for at most 264


def read_pcd(path: Path) -> Cloud:
    fields, organised = _read_fields(path)
    return replace(from_fields(fields), organised=organised)


def pcd_blocks(path: Path) -> Iterator[Cloud]:
    fields, organised = _read_fields(path)
    return (replace(block, organised=organised) for block in field_blocks(fields))


def _read_fields(path: Path) -> tuple[dict[str, np.ndarray], bool]:
    with path.open("rb") as file:
        header = _read_header(file)
        check_count(header.points)
        if not header.points:
            raise PoemError("there are no points")
        if header.data == Encoding.ASCII:
            fields = _read_text(file, header)
        elif header.data == Encoding.BINARY:
            fields = named_fields(map_records(path, header.build_dtype(), header.points, file.tell()))
        else:
            fields = named_fields(_read_compressed(file, header, path.stat().st_size))
    return unpack_colors(fields), header.height > 1


def _read_header(file: BinaryIO) -> MetaData:
    entries: dict[str, list[str]] = {}
    for line in islice(iter(lambda: file.readline(1 << 16), b""), MAX_HEADER_LINES):
        key, *values = line.decode("utf-8-sig", "replace").split() or [""]
        entries[key.upper()] = values
        if key.upper() == "DATA":
            break
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE", "WIDTH", "DATA") if not entries.get(key)]:
        raise PoemError(f"not a PCD file, or truncated: the header has no {missing[0]} line")
    counts = [int(count) for count in entries.get("COUNT", ["1"] * len(entries["FIELDS"]))]
    if len({len(counts), *(len(entries[key]) for key in ("FIELDS", "SIZE", "TYPE"))}) > 1:
        raise PoemError("the header's FIELDS, SIZE, TYPE and COUNT lines differ in length")
    if sum(counts) > 1 << 16:
        raise PoemError(f"the header claims {sum(counts):,} values for each point")
    # Lidar drivers write padding fields that are all named "_", some with a count of 0, which pypcd4 refuses.
    kept = [position for position, count in enumerate(counts) if count]
    width, height = int(entries["WIDTH"][0]), int(entries.get("HEIGHT", ["1"])[0])
    return MetaData(
        fields=tuple(_plain_names([entries["FIELDS"][at].lower() for at in kept])),
        size=tuple(int(entries["SIZE"][at]) for at in kept),
        type=tuple(entries["TYPE"][at].upper() for at in kept),  # type: ignore[misc]
        count=tuple(counts[at] for at in kept),
        points=int(entries["POINTS"][0]) if "POINTS" in entries else width * height,
        width=width,
        height=height,
        data=Encoding(entries["DATA"][0].lower()),
    )


def _plain_names(names: list[str]) -> list[str]:
    """pypcd4 cuts a name such as Roughness_(0.5) in pieces, and NumPy takes no name twice."""
    if repeated := [axis for axis in "xyz" if names.count(axis) > 1]:
        raise PoemError(f"the header has more than one field {repeated[0]}")
    return [
        name if re.fullmatch("[a-z][a-z0-9_]*", name) and names.index(name) == at else f"unnamed{at}"
        for at, name in enumerate(names)
    ]


def _read_text(file: BinaryIO, header: MetaData) -> dict[str, np.ndarray]:
    """pypcd4 splits on single spaces only, and would round map coordinates to their declared float."""
    types = header.build_dtype()
    names = types.names or ()
    lines = (line.decode("latin-1") for line in file if line.lstrip()[:1] not in b"#")
    blocks = []
    float_colors: set[str] = {name for name in ("rgb", "rgba") if name in names and types[name].kind == "f"}
    printed_as_floats: set[str] = set()
    while block := list(islice(lines, LINES_AT_ONCE)):
        blocks.append(parse_rows(block))
        if blocks[-1].shape[1] != len(names):
            raise PoemError(f"points have {blocks[-1].shape[1]} values, but the header names {len(names)}")
        for name in float_colors - printed_as_floats:
            # A packed colour of type F is printed as that float, or by some releases of PCL as the integer of its bits.
            cells = (cell for line in block for cell in line.split()[names.index(name) :][:1])
            if not is_whole(np.nan_to_num(blocks[-1][:, names.index(name)])) or re.search("[.,eE]", "".join(cells)):
                printed_as_floats.add(name)
    check_held(header.points, sum(map(len, blocks)))
    fields = dict(zip(names, np.concatenate(blocks).T, strict=True))
    for name in {"rgb", "rgba"} & set(fields):
        column = fields[name]
        fields[name] = column.astype("<f4") if name in printed_as_floats else column.astype(np.int64).astype("<u4")
    return fields


def _read_compressed(file: BinaryIO, header: MetaData, size: int) -> np.ndarray:
    start = file.tell()
    check_held(8, size - start, "bytes of sizes")
    compressed, expanded = struct.unpack("<II", file.read(8))
    check_held(compressed, size - start - 8, "compressed bytes")
    check_held(header.points, min(expanded, compressed * MAX_LZF_RATIO) // header.build_dtype().itemsize)
    if expanded != header.points * header.build_dtype().itemsize:
        raise PoemError(f"{expanded:,} bytes of data do not fit the header's {header.points:,} points")
    file.seek(start)
    with io.BytesIO(header.compose_header().encode() + file.read(8 + compressed)) as mended:
        return PointCloud.from_fileobj(mended).pc_data  # type: ignore[arg-type]
