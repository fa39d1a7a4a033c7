"""Leica's PTX: one or more scans, each a grid of points in the scanner's frame with the matrix that registers it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import filterfalse, islice
from pathlib import Path

import numpy as np

from poem_runtime.clouds.cloud import Cloud, check_count, check_held, from_fields
from poem_runtime.clouds.numerals import LINES_AT_ONCE, bounded_lines, open_text, parse_rows
from poem_runtime.errors import PoemError

NAMES = ("x", "y", "z", "intensity", "red", "green", "blue")
HEADER_LINES = 10  # columns, rows, the scanner's position and three axes, and the four rows of the matrix


def read_ptx(path: Path) -> Cloud:
    blocks: list[np.ndarray] = []
    withheld = 0
    with open_text(path) as file:
        lines = filterfalse(str.isspace, bounded_lines(file))
        while header := list(islice(lines, HEADER_LINES)):
            count, matrix = _parse_header(header)
            check_count(sum(map(len, blocks)) + count)
            for block in _read_scan(lines, count):
                # A beam with no return is at the scanner's origin, which the matrix would move among the real points.
                missing = ~block[:, :3].any(1)
                block[:, :3] = block[:, :3] @ matrix[:3, :3] + matrix[3, :3]
                block[missing, :3] = np.nan
                withheld += int(np.count_nonzero(missing))
                blocks.append(block)
    if not blocks:
        raise PoemError("there are no points")
    # Only what every scan has is kept.
    shared = NAMES[: min(block.shape[1] for block in blocks)]
    fields = {name: np.concatenate([block[:, at] for block in blocks]) for at, name in enumerate(shared)}
    return replace(from_fields(fields), up="z", withheld=withheld)


def _parse_header(lines: list[str]) -> tuple[int, np.ndarray]:
    if not all(line.strip().isdecimal() for line in lines[:2]):
        raise PoemError(f"not a PTX file: a scan begins with its columns and rows, not {lines[0].strip()[:60]!r}")
    check_held(HEADER_LINES, len(lines), "header lines")
    matrix = parse_rows(lines[6:])
    if matrix.shape != (4, 4):
        raise PoemError("not a PTX file: a scan's header does not end in a 4 by 4 matrix")
    return int(lines[0]) * int(lines[1]), matrix


def _read_scan(lines: Iterator[str], count: int) -> Iterator[np.ndarray]:
    for held in range(0, count, LINES_AT_ONCE):
        block = list(islice(lines, wanted := min(LINES_AT_ONCE, count - held)))
        if len(block) < wanted:
            check_held(count, held + len(block))
        try:
            yield parse_rows(block)
        except ValueError:
            # Some scanners print no colour for a missing return.
            widest = max(len(line.split()) for line in block)
            yield parse_rows(
                [f"{line.rstrip()} 0 0 0\n" if len(line.split()) == 4 < widest else line for line in block]
            )
