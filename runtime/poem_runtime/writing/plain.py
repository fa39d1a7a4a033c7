"""The formats that need no library."""

from typing import BinaryIO

import numpy as np

from poem_runtime import kinds
from poem_runtime.clouds.cloud import POINTS_AT_ONCE
from poem_runtime.writing.scan import LabelledScan

PLY_TYPES = {"<f8": "double", "<f4": "float", "u1": "uchar", "<i4": "int"}
MOST_INSTANCES = 0xFFFF


def write_ply(file: BinaryIO, scan: LabelledScan) -> None:
    """Binary PLY with double coordinates, so that a georeferenced scan stays where it was."""
    for number, (block, rows) in enumerate(scan.blocks()):
        labels = scan.labels[rows]
        columns = [(axis, "<f8", values) for axis, values in zip("xyz", block.points.T, strict=True)]
        colors = zip(("red", "green", "blue"), scan.color_table[labels].T, strict=True)
        columns += [*((name, "u1", values) for name, values in colors), ("label", "<i4", scan.code_table[labels])]
        if scan.codes and block.intensity is not None:
            columns.append(("intensity", "<f4", block.intensity))
        if scan.members is not None:
            columns.append(("object", "<i4", scan.members[rows]))
        if not number:
            header = [
                "ply",
                "format binary_little_endian 1.0",
                f"comment {kinds.MARK}",
                f"element vertex {scan.points}",
            ]
            header += [f"property {PLY_TYPES[kind]} {name}" for name, kind, _ in columns] + ["end_header\n"]
            file.write("\n".join(header).encode())
        records = np.empty(len(block), [(name, kind) for name, kind, _ in columns])
        for name, _, values in columns:
            records[name] = values
        file.write(records.data)


def write_label(file: BinaryIO, scan: LabelledScan) -> None:
    """SemanticKITTI's: for each row a class code, 0 for none, and in the high half its object's number from 1."""
    for first in range(0, len(scan.labels), POINTS_AT_ONCE):
        rows = slice(first, first + POINTS_AT_ONCE)
        words = scan.code_table.clip(0).astype("<u4")[scan.labels[rows]]
        if scan.members is not None:
            words |= np.where(scan.members[rows] < MOST_INSTANCES, scan.members[rows] + 1, 0).astype("<u4") << 16
        file.write(words.data)


def write_npy(file: BinaryIO, scan: LabelledScan) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "<i4", "fortran_order": False, "shape": scan.labels.shape})
    for first in range(0, len(scan.labels), POINTS_AT_ONCE):
        file.write(scan.labels[first : first + POINTS_AT_ONCE].astype("<i4").data)
