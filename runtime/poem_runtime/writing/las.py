"""LAS and LAZ. A scan from such a file is copied byte for byte but for its classes and the header's layout.

laspy's writer would rebuild the header and each record that it knows, and refuses LAS 1.0 and COPC files.
"""

import struct
from pathlib import Path
from typing import BinaryIO

import laspy
import lazrs
import numpy as np

from poem_runtime import kinds
from poem_runtime.clouds import las
from poem_runtime.clouds.cloud import Cloud
from poem_runtime.clouds.failures import MALFORMED, explained
from poem_runtime.clouds.las_records import (
    EXTENDED_RECORDS,
    HEADER_SIZE,
    RECORD,
    WAVEFORMS,
    Record,
    extended_records,
    plain_records,
)
from poem_runtime.errors import PoemError
from poem_runtime.writing.scan import LabelledScan

SOFTWARE, FIRST_POINT, POINT_FORMAT = 58, 96, 104  # offsets in the header
COMPRESSED = 0x80
LASZIP = b"laszip encoded", 22204
# These describe how the source's points are stored, which is not how the copy's are.
STORAGE_OWNERS = (LASZIP[0], b"copc")
SPATIAL_INDEX = b"LAStools", 30
NEW_SCALE = 0.001
BYTES_AT_ONCE = 1 << 22


def write_las(file: BinaryIO, scan: LabelledScan, compress: bool = False) -> None:
    check_codes(scan.file, int(scan.code_table.max()))
    if not (scan.file and _is_las(scan.file)):
        _create(file, scan, compress)
        return
    try:
        _copy(scan.file, file, scan, compress)
    except MALFORMED as error:
        raise PoemError(f"{scan.file}: cannot copy it ({error})") from error


def write_laz(file: BinaryIO, scan: LabelledScan) -> None:
    write_las(file, scan, compress=True)


def check_codes(source: Path | None, largest: int) -> None:
    if largest > 255:
        raise PoemError(f"LAS holds class codes up to 255, and the model has {largest}; write .ply or .label")
    if largest > 31 and source and _is_las(source):
        with explained(source, "LAS", "clouds"), las.opened(source) as reader:
            if _class_bits(reader.header) < largest:
                raise PoemError(
                    f"its point format {reader.header.point_format.id} holds class codes up to 31, and the model has "
                    f"{largest}; convert it with: laspy convert IN OUT --point-format-id 7"
                )


def _is_las(path: Path) -> bool:
    return path.suffix.lower() in (".las", ".laz")


def _class_bits(header: laspy.LasHeader) -> int:
    """Flags share the class's byte in the older point formats, from LAS 1.1 on."""
    return 0x1F if header.point_format.id < 6 and header.version.minor else 0xFF


def _copy(source: Path, file: BinaryIO, scan: LabelledScan, compress: bool) -> None:
    with las.opened(source) as reader, source.open("rb") as original:
        header, point_format = reader.header, reader.header.point_format
        scan.check_rows(header.point_count)
        method = lazrs.LazVlr.new_for_compression(point_format.id, point_format.num_extra_bytes) if compress else None
        start = _start(original, header.offset_to_point_data, method)
        file.write(start)
        compressor = lazrs.ParLasZipCompressor(file, method) if compress else None
        field = "raw_classification" if point_format.id < 6 else "classification"
        codes, flags, first = scan.code_table.astype(np.uint8), np.uint8(0xFF ^ _class_bits(header)), 0
        for block in scan.watched(las.records(reader), len):
            labels, stored = scan.labels[first : first + len(block)], block.array[field]
            first += len(block)
            new = codes.take(labels)
            np.copyto(stored, new | stored & flags if flags else new, where=labels >= 0 if labels.min() < 0 else True)
            (compressor.compress_many if compressor else file.write)(block.array.view(np.uint8))
        if compressor:
            compressor.done()
        _copy_extended_records(original, file, start, header.version.minor)
        file.seek(0)
        file.write(start)


def _start(original: BinaryIO, size: int, method: "lazrs.LazVlr | None") -> bytearray:
    """Everything before the points, which in the original is `size` bytes."""
    found = list(plain_records(original))
    original.seek(0)
    content = original.read(size)
    (header_size,) = struct.unpack_from("<H", content, HEADER_SIZE)
    records = [content[record.start : record.end] for record in found if not _describes_storage(record)]
    if method:
        records.append(RECORD.pack(0, *LASZIP, len(method.record_data()), b"") + method.record_data())
    start = bytearray(content[:header_size] + b"".join(records) + content[found[-1].end if found else header_size :])
    struct.pack_into("32s", start, SOFTWARE, kinds.MARK.encode())
    point_format = start[POINT_FORMAT] & 0x3F | (COMPRESSED if method else 0)
    struct.pack_into("<IIB", start, FIRST_POINT, len(start), len(records), point_format)
    return start


def _describes_storage(record: Record) -> bool:
    return record.owner in STORAGE_OWNERS or (record.owner, record.number) == SPATIAL_INDEX


def _copy_extended_records(original: BinaryIO, file: BinaryIO, start: bytearray, minor_version: int) -> None:
    """They follow the points, and may hold the coordinate system or waveforms. `start` gets their new places."""
    records = [record for record in extended_records(original, minor_version) if not _describes_storage(record)]
    first, (waveforms,) = file.seek(0, 2), struct.unpack_from("<Q", start, WAVEFORMS) if records else (0,)
    for record in records:
        if record.start == waveforms:
            struct.pack_into("<Q", start, WAVEFORMS, file.tell())
        original.seek(record.start)
        for at in range(record.start, record.end, BYTES_AT_ONCE):
            file.write(original.read(min(BYTES_AT_ONCE, record.end - at)))
    if minor_version >= 4:
        struct.pack_into("<QI", start, EXTENDED_RECORDS, first if records else 0, len(records))


def _create(file: BinaryIO, scan: LabelledScan, compress: bool) -> None:
    """LAS 1.4 to the millimetre, for a scan from another format."""
    writer = None
    for block, rows in scan.blocks():
        if not len(block):
            continue
        if writer is None:
            header = laspy.LasHeader(point_format=6 if block.colors is None else 7, version="1.4")
            header.scales, header.offsets = np.full(3, NEW_SCALE), np.median(block.points, 0).round()
            header.generating_software = kinds.MARK
            writer = laspy.LasWriter(file, header, do_compress=compress, closefd=False)
            # Fractions fill the field's 16 bits.
            is_fraction = block.intensity is not None and block.intensity.dtype.kind == "f"
            gain = 65535 if is_fraction and np.fmax.reduce(np.asarray(block.intensity)) <= 1 else 1
        writer.write_points(_new_points(writer.header, block, scan.code_table[scan.labels[rows]].clip(0), gain))
    if writer:
        writer.close()


def _new_points(header: laspy.LasHeader, block: Cloud, codes: np.ndarray, gain: int) -> laspy.ScaleAwarePointRecord:
    points = laspy.ScaleAwarePointRecord.zeros(len(block), header=header)
    steps = np.rint((block.points - header.offsets) / NEW_SCALE)
    if abs(steps).max() >= 2**31:
        raise PoemError("the scan is too wide for LAS at a millimetre; write .ply")
    fields = dict(zip("XYZ", steps.T.astype(np.int32), strict=True)) | {"classification": codes}
    returns = np.ones((len(block), 2), np.uint8) if block.returns is None else block.returns.clip(0, 15)
    fields |= zip(("return_number", "number_of_returns"), returns.T, strict=True)
    if block.intensity is not None:
        fields["intensity"] = np.rint(np.nan_to_num(block.intensity * float(gain))).clip(0, 65535).astype(np.uint16)
    if block.colors is not None:
        fields |= zip(("red", "green", "blue"), block.colors.T * np.uint16(257), strict=True)
    for name, values in fields.items():
        points[name] = values
    return points
