"""LAS and LAZ through laspy, a block at a time."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import laspy
import numpy as np

from poem_runtime.clouds.cloud import POINTS_AT_ONCE, Cloud, check_count, check_held, side_by_side, to_colors
from poem_runtime.clouds.las_records import RECORD, units_of
from poem_runtime.errors import PoemError

SMALLEST_HEADER = 227
UNCHUNKED_COMPRESSOR = 1


def read_las(path: Path) -> Cloud:
    with opened(path, whole=True) as reader:
        header = reader.header
        arrays: dict[str, np.ndarray] = {}
        held = withheld = 0
        for block in records(reader):
            columns, flagged = _columns(block, header)
            arrays = arrays or {name: column[:0].copy() for name, column in columns.items()}
            rows = slice(held, held + len(block))
            held, withheld = rows.stop, withheld + flagged
            # A compressed file's count cannot be checked beforehand, so its arrays grow as points arrive.
            capacity = min(2 * held, header.point_count) if header.are_points_compressed else header.point_count
            for name, array in arrays.items():
                if held > len(array):
                    array.resize((capacity, *array.shape[1:]), refcheck=False)
                array[rows] = columns[name]
        return _cloud(arrays or {"points": np.empty((0, 3))}, withheld, units(path, header))


def las_blocks(path: Path) -> Iterator[Cloud]:
    with opened(path) as reader:
        stated = units(path, reader.header)
        for block in records(reader):
            yield _cloud(*_columns(block, reader.header), stated)


def units(path: Path, header: laspy.LasHeader) -> tuple[float, float, float]:
    with path.open("rb") as file:
        return units_of(file, header)


@contextmanager
def opened(path: Path, whole: bool = False) -> Iterator[laspy.LasReader]:
    """A reader, once the header's claims have been checked against the file. `whole` limits the point count."""
    size = path.stat().st_size
    _check_offsets(path, size)
    try:
        with laspy.open(path, read_evlrs=False) as reader:
            header = reader.header
            if whole:
                check_count(header.point_count)
            if header.are_points_compressed:
                _check_compressor(header)
                _check_chunk_table(path, header.offset_to_point_data, size)
            else:
                check_held(header.point_count, (size - header.offset_to_point_data) // header.point_format.size)
            yield reader
    except laspy.LaspyException as error:
        raise PoemError(f"not a valid LAS file ({type(error).__name__}: {error})") from error


def records(reader: laspy.LasReader) -> Iterator[laspy.ScaleAwarePointRecord]:
    count, held = reader.header.point_count, 0
    try:
        for block in reader.chunk_iterator(POINTS_AT_ONCE):
            held += len(block)
            yield block
    except RuntimeError as error:
        raise PoemError(f"truncated or damaged: the {count:,} points do not expand ({error})") from error
    check_held(count, held)


def _check_offsets(path: Path, size: int) -> None:
    """laspy reads as many bytes and records as the header says, whatever the size of the file."""
    with path.open("rb") as file:
        start = file.read(SMALLEST_HEADER)
    if not start.startswith(b"LASF"):
        raise PoemError("not a LAS or LAZ file: it does not begin with 'LASF'")
    check_held(SMALLEST_HEADER, size, "bytes")
    first_point, records = struct.unpack_from("<II", start, 96)
    check_held(first_point, size, "bytes before the points")
    check_held(records, (first_point - SMALLEST_HEADER) // RECORD.size, "variable-length records")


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


def _columns(block: laspy.ScaleAwarePointRecord, header: laspy.LasHeader) -> tuple[dict[str, np.ndarray], int]:
    """A block's arrays under their names in a cloud, and how many of its points are withheld."""
    stored = block.array
    points = np.empty((len(block), 3))
    for axis, name in enumerate("XYZ"):
        np.add(stored[name] * header.scales[axis], header.offsets[axis], out=points[:, axis])
    columns = {"points": points, "intensity": stored["intensity"].copy()}
    columns["returns"] = side_by_side([np.asarray(block.return_number), np.asarray(block.number_of_returns)], np.uint8)
    if "red" in header.point_format.dimension_names:
        columns["colors"] = side_by_side([stored[name] for name in ("red", "green", "blue")], np.uint16)
    # LAS 1.0 has no flags: the whole byte is the class.
    if not header.version.minor:
        return columns | {"classes": stored["raw_classification"].copy()}, 0
    withheld = np.flatnonzero(np.asarray(block.withheld))
    points[withheld] = np.nan
    return columns | {"classes": np.array(block.classification)}, len(withheld)


def _cloud(columns: dict[str, np.ndarray], withheld: int, units: tuple[float, float, float]) -> Cloud:
    as_bytes = {"colors": to_colors(list(columns["colors"].T))} if "colors" in columns else {}
    return Cloud(**columns | as_bytes, up="z", withheld=withheld, units=units)  # type: ignore[arg-type]
