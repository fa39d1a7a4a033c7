"""A LAS file's variable-length records as bytes, and the unit of length that they state."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import laspy
import numpy as np

from poem_runtime.clouds.cloud import DEGREES, METRES, check_held
from poem_runtime.errors import PoemError

# Offsets in the header.
HEADER_SIZE, WAVEFORMS, EXTENDED_RECORDS = 94, 227, 235
RECORD = struct.Struct("<H16sHH32s")  # reserved, the owner, its number, the bytes that follow, and a description
EXTENDED_RECORD = struct.Struct("<H16sHQ32s")

PROJECTION, WKT, GEO_KEYS = b"LASF_Projection", 2112, 34735
MOST_WKT_BYTES = 1 << 16
MODEL_KEY, GEOGRAPHIC, LINEAR_UNIT_KEY, VERTICAL_UNIT_KEY = 1024, 2, 3076, 4099
UNITS = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # by their EPSG codes
WKT_UNIT = re.compile(r'\b(?:LENGTH)?UNIT\s*\[\s*"([^"]*)"', re.IGNORECASE)


class Record(NamedTuple):
    owner: bytes
    number: int
    start: int  # in the file
    content: int
    end: int


def plain_records(file: BinaryIO) -> Iterator[Record]:
    """Those between the header and the points."""
    at, _, count = _unpacked(file, HEADER_SIZE, struct.Struct("<HII"))
    return _records(file, at, count, RECORD)


def extended_records(file: BinaryIO, minor_version: int) -> Iterator[Record]:
    """Those after the points. LAS 1.3 has one at most, for waveforms."""
    if minor_version >= 4:
        at, count = _unpacked(file, EXTENDED_RECORDS, struct.Struct("<QI"))
    else:
        at = _unpacked(file, WAVEFORMS, struct.Struct("<Q"))[0] if minor_version == 3 else 0
        count = int(at > 0)
    return _records(file, at, count, EXTENDED_RECORD)


def _records(file: BinaryIO, at: int, count: int, layout: struct.Struct) -> Iterator[Record]:
    for _ in range(count):
        _, owner, number, size, _ = _unpacked(file, at, layout)
        start, at = at, at + layout.size + size
        check_held(at, file.seek(0, 2), "bytes")
        yield Record(owner.partition(b"\0")[0], number, start, start + layout.size, at)


def _unpacked(file: BinaryIO, at: int, layout: struct.Struct) -> tuple:
    check_held(at + layout.size, file.seek(0, 2), "bytes")
    file.seek(at)
    return layout.unpack(file.read(layout.size))


def units_of(file: BinaryIO, header: laspy.LasHeader) -> tuple[float, float, float]:
    """As `Cloud.units`. Heights are in the unit of the map unless they have their own."""
    stated = {}
    with suppress(PoemError):  # the points may be sound where the records after them are not
        for records in (plain_records(file), extended_records(file, header.version.minor)):
            for record in (record for record in records if record.owner == PROJECTION):
                file.seek(record.content)
                stated[record.number] = file.read(min(record.end - record.content, MOST_WKT_BYTES))
    is_geographic, across, upwards = _of_wkt(stated[WKT]) if stated.get(WKT) else _of_keys(stated.get(GEO_KEYS, b""))
    # Many files in metres name a geographic system that they were once in.
    if is_geographic and (abs(header.mins[:2]) <= 360).all() and (header.maxs - header.mins)[:2].max() < 1:
        return DEGREES
    return (across, across, upwards or across) if across else METRES


def _of_wkt(content: bytes) -> tuple[bool, float | None, float | None]:
    """A system's own unit comes after those of the systems that it is built on."""

    def unit(text: str) -> float | None:
        if not (names := WKT_UNIT.findall(text)):
            return None
        is_foot, is_us = (re.search(pattern, names[-1], re.IGNORECASE) for pattern in ("f(oo|ee)?t", "us|survey"))
        return UNITS[9001 if not is_foot else 9003 if is_us else 9002]

    flat, *upright = re.split(r"\bVERT_?CR?S\b", content.decode("latin-1"), maxsplit=1)
    return "GEOG" in flat and "PROJC" not in flat, unit(flat), unit("".join(upright))


def _of_keys(content: bytes) -> tuple[bool, float | None, float | None]:
    """GeoTIFF's keys: after four numbers, each has its own, where its value is, a count, and the value."""
    entries = np.frombuffer(content, "<u2", len(content) // 8 * 4).reshape(-1, 4)[1:]
    keys = {key: value for key, place, _, value in entries.tolist() if not place}
    across, upwards = (UNITS.get(keys.get(key, 0)) for key in (LINEAR_UNIT_KEY, VERTICAL_UNIT_KEY))
    return keys.get(MODEL_KEY) == GEOGRAPHIC, across or (upwards and 1.0), upwards
