"""PCD through pypcd4, after checking the header's claims against the file."""

import io
import struct
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pypcd4 import Encoding, MetaData, PointCloud

from poem_runtime.clouds.arrays import map_records
from poem_runtime.clouds.cloud import Cloud, check_count, check_held, from_fields, named_fields
from poem_runtime.errors import PoemError

MAX_HEADER_LINES = 1000
MAX_LZF_RATIO = 88  # three bytes stand for at most 264


def read_pcd(path: Path) -> Cloud:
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
    packed = fields.get("rgb", fields.get("rgba"))
    if packed is not None and packed.itemsize == 4:
        fields.update(zip(("blue", "green", "red"), packed[:, None].view(np.uint8).T, strict=False))
    return replace(from_fields(fields), organised=header.height > 1)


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
        fields=tuple(f"padding{at}" if entries["FIELDS"][at] == "_" else entries["FIELDS"][at] for at in kept),
        size=tuple(int(entries["SIZE"][at]) for at in kept),
        type=tuple(entries["TYPE"][at].upper() for at in kept),  # type: ignore[misc]
        count=tuple(counts[at] for at in kept),
        points=int(entries["POINTS"][0]) if "POINTS" in entries else width * height,
        width=width,
        height=height,
        data=Encoding(entries["DATA"][0].lower()),
    )


def _read_text(file: BinaryIO, header: MetaData) -> dict[str, np.ndarray]:
    """pypcd4 splits on single spaces only, and would round map coordinates to their declared float."""
    names = header.build_dtype().names or ()
    start = file.tell()
    if not file.read(1 << 12).strip():
        check_held(header.points, 0)
    file.seek(start)
    table = np.loadtxt(file, ndmin=2)
    check_held(header.points, len(table))
    if table.shape[1] != len(names):
        raise PoemError(f"points have {table.shape[1]} values, but the header names {len(names)}")
    fields = {name.lower(): column for name, column in zip(names, table.T, strict=True)}
    for name in {"rgb", "rgba"} & set(fields):
        # Packed colours are printed either as an integer or as the float with the same bits.
        column = fields[name]
        whole = ((column == column.round()) & (column >= 0) & (column < 2**32)).all()
        fields[name] = column.astype("<u4" if whole else "<f4")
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
