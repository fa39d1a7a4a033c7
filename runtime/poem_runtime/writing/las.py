"""LAS and LAZ. A scan from such a file is copied byte for byte but for its classes and the header's layout.

laspy's writer would rebuild the header and each record that it knows, and refuses LAS 1.0 and COPC files.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import laspy
import lazrs
import numpy as np

from poem_runtime import kinds
from poem_runtime.clouds import las
from poem_runtime.clouds.cloud import Cloud, check_held
from poem_runtime.clouds.failures import explained
from poem_runtime.errors import PoemError
from poem_runtime.writing.scan import LabelledScan

# Offsets in the header.
SOFTWARE, HEADER_SIZE, FIRST_POINT, POINT_FORMAT, WAVEFORMS, EXTENDED_RECORDS = 58, 94, 96, 104, 227, 235
COMPRESSED = 0x80
RECORD = struct.Struct("<H16sHH32s")  # reserved, the owner, its number, the bytes that follow, and a description
EXTENDED_RECORD = struct.Struct("<H16sHQ32s")
LASZIP = b"laszip encoded", 22204
# These describe how the source's points are stored, which is not how the copy's are.
STORAGE_OWNERS = (LASZIP[0], b"copc")
SPATIAL_INDEX = b"LAStools", 30
NEW_SCALE = 0.001
BYTES_AT_ONCE = 1 << 22


def write_las(file: BinaryIO, scan: LabelledScan, compress: bool = False) -> None:
    check_codes(scan.file, int(scan.code_table.max()))
    if scan.file and _is_las(scan.file):
        _copy(scan.file, file, scan, compress)
    else:
        _create(file, scan, compress)


def write_laz(file: BinaryIO, scan: LabelledScan) -> None:
    write_las(file, scan, compress=True)


def check_codes(source: Path | None, largest: int) -> None:
    if largest > 255:
        raise PoemError(f"LAS holds class codes up to 255, and the model has {largest}; write .ply or .label")
    if largest > 31 and source and _is_las(source):
        with explained(source, "LAS", "clouds"), las.opened(source) as reader:
            if _class_bits(reader.header) < largest:
                raise PoemError(
                    f"point format {reader.header.point_format.id} holds class codes up to 31, and the model has "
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
        start = _start(original.read(header.offset_to_point_data), method)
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
        _copy_extended_records(original, file, start, header)
        file.seek(0)
        file.write(start)


def _start(original: bytes, method: "lazrs.LazVlr | None") -> bytearray:
    """Everything before the points."""
    at, _, count = struct.unpack_from("<HII", original, HEADER_SIZE)
    start, records = bytearray(original[:at]), []
    for _ in range(count):
        _, owner, number, size, _ = RECORD.unpack_from(original, at)
        if not _describes_storage(owner, number):
            records.append(original[at : at + RECORD.size + size])
        at += RECORD.size + size
    if method:
        records.append(RECORD.pack(0, *LASZIP, len(method.record_data()), b"") + method.record_data())
    start += b"".join(records) + original[at:]
    struct.pack_into("32s", start, SOFTWARE, kinds.MARK.encode())
    point_format = start[POINT_FORMAT] & 0x3F | (COMPRESSED if method else 0)
    struct.pack_into("<IIB", start, FIRST_POINT, len(start), len(records), point_format)
    return start


def _describes_storage(owner: bytes, number: int) -> bool:
    owner = owner.partition(b"\0")[0]
    return owner in STORAGE_OWNERS or (owner, number) == SPATIAL_INDEX


def _copy_extended_records(original: BinaryIO, file: BinaryIO, start: bytearray, header: laspy.LasHeader) -> None:
    """They follow the points, and may hold the coordinate system or waveforms. `start` gets their new places."""
    minor = header.version.minor
    waveforms = struct.unpack_from("<Q", start, WAVEFORMS)[0] if minor >= 3 else 0
    at, count = struct.unpack_from("<QI", start, EXTENDED_RECORDS) if minor >= 4 else (waveforms, int(waveforms > 0))
    end, first, kept = original.seek(0, 2), file.seek(0, 2), 0
    for _ in range(count):
        check_held(at + EXTENDED_RECORD.size, end, "bytes")
        original.seek(at)
        _, owner, number, size, _ = EXTENDED_RECORD.unpack(original.read(EXTENDED_RECORD.size))
        size += EXTENDED_RECORD.size
        check_held(at + size, end, "bytes")
        if not _describes_storage(owner, number):
            if at == waveforms:
                struct.pack_into("<Q", start, WAVEFORMS, file.tell())
            file.writelines(_pieces(original, at, size))
            kept += 1
        at += size
    if minor >= 4:
        struct.pack_into("<QI", start, EXTENDED_RECORDS, first if kept else 0, kept)


def _pieces(file: BinaryIO, start: int, size: int) -> Iterator[bytes]:
    file.seek(start)
    return (file.read(min(BYTES_AT_ONCE, size - done)) for done in range(0, size, BYTES_AT_ONCE))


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
