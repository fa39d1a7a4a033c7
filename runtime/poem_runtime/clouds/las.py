"""LAS and LAZ through laspy, a block at a time."""

import struct
from pathlib import Path

import laspy
import numpy as np

from poem_runtime.clouds.cloud import Cloud, check_count, check_held, side_by_side, to_colors
from poem_runtime.errors import PoemError

POINTS_AT_ONCE = 1 << 17
SMALLEST_HEADER = 227
RECORD_HEADER = 54
UNCHUNKED_COMPRESSOR = 1


def read_las(path: Path) -> Cloud:
    size = path.stat().st_size
    _check_offsets(path, size)
    try:
        with laspy.open(path, read_evlrs=False) as reader:
            header = reader.header
            check_count(header.point_count)
            if header.are_points_compressed:
                _check_compressor(header)
                _check_chunk_table(path, header.offset_to_point_data, size)
            else:
                check_held(header.point_count, (size - header.offset_to_point_data) // header.point_format.size)
            return _read_points(reader)
    except laspy.LaspyException as error:
        raise PoemError(f"not a valid LAS file ({type(error).__name__}: {error})") from error


def _check_offsets(path: Path, size: int) -> None:
    """laspy reads as many bytes and records as the header says, whatever the size of the file."""
    with path.open("rb") as file:
        start = file.read(SMALLEST_HEADER)
    if not start.startswith(b"LASF"):
        raise PoemError("not a LAS or LAZ file: it does not begin with 'LASF'")
    check_held(SMALLEST_HEADER, size, "bytes")
    first_point, records = struct.unpack_from("<II", start, 96)
    check_held(first_point, size, "bytes before the points")
    check_held(records, (first_point - SMALLEST_HEADER) // RECORD_HEADER, "variable-length records")


def _check_compressor(header: laspy.LasHeader) -> None:
    for record in header.vlrs.get("LasZipVlr"):
        compressor, _, major, minor = struct.unpack_from("<HHBB", record.record_data)
        if compressor == UNCHUNKED_COMPRESSOR:
            raise PoemError(
                f"compressed by the old LASzip {major}.{minor}, whose method lazrs does not expand; "
                "convert it with: laszip -i FILE.laz -o FILE.las"
            )


def _check_chunk_table(path: Path, first_point: int, size: int) -> None:
    """lazrs allocates the table of compressed chunks unchecked, and ends the process if it cannot."""
    import lazrs  # noqa: F401  (so that its absence is reported as a missing extra)

    with path.open("rb") as file:
        file.seek(first_point)
        table = int.from_bytes(file.read(8), "little", signed=True)
        if table > first_point:
            check_held(table + 8, size, "bytes")
            file.seek(table + 4)
            check_held(int.from_bytes(file.read(4), "little"), table - first_point, "compressed chunks")


def _read_points(reader: laspy.LasReader) -> Cloud:
    header = reader.header
    has_colors = "red" in header.point_format.dimension_names
    points, colors, intensity = np.empty((0, 3)), np.empty((0, 3 * has_colors), np.uint16), np.empty(0, np.uint16)
    held = withheld = 0
    try:
        for block in reader.chunk_iterator(POINTS_AT_ONCE):
            rows = slice(held, held + len(block))
            held = rows.stop
            if held > len(points):
                # A compressed file's count cannot be checked beforehand, so its arrays grow as points arrive.
                capacity = min(2 * held, header.point_count) if header.are_points_compressed else header.point_count
                for array in (points, colors, intensity):
                    array.resize((capacity, *array.shape[1:]), refcheck=False)
            for axis, name in enumerate("XYZ"):
                points[rows, axis] = block.array[name] * header.scales[axis] + header.offsets[axis]
            # LAS 1.0 has no flags: the whole byte is the class.
            if header.version.minor:
                flagged = rows.start + np.flatnonzero(np.asarray(block.withheld))
                points[flagged] = np.nan
                withheld += len(flagged)
            intensity[rows] = block.array["intensity"]
            if has_colors:
                colors[rows] = side_by_side([block.array[name] for name in ("red", "green", "blue")], np.uint16)
    except RuntimeError as error:
        raise PoemError(f"truncated or damaged: the {header.point_count:,} points do not expand ({error})") from error
    check_held(header.point_count, held)
    as_bytes = to_colors(list(colors.T)) if has_colors else None
    return Cloud(points, colors=as_bytes, intensity=intensity, up="z", withheld=withheld)
