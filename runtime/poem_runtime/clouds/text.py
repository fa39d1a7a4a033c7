"""Text tables (XYZ, PTS, CSV, TXT), as scanners, scripts and spreadsheets write them."""

import csv
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from poem_runtime.clouds.arrays import SYDNEY_FIELDS, SYDNEY_UP
from poem_runtime.clouds.cloud import FIELD_NAMES, Cloud, check_count, check_held, from_fields, from_table
from poem_runtime.errors import PoemError

LINES_AT_ONCE = 1 << 14
MAX_LINE = 1 << 16
SEPARATORS = (";", "\t", "|", ",", None)  # None is any run of white space
COMMENT = re.compile(r"\s*(//|%|#(?![A-Z/0]+[!?]|N/A))")  # #DIV/0! and #N/A are a spreadsheet's values
SUMMARY_ROW = re.compile(r"\W*(total|sum|mean|average)\b", re.IGNORECASE)
NUMBER_LIKE = re.compile(r"[-+(]?\d[\d\s.,']*[-)]?")
MISSING = ("", "na", "n/a", "#n/a", "null", "none")
COORDINATE_NAMES = (("x", "y", "z"), *(("easting", "northing", up) for up in ("elevation", "height", "altitude", "z")))
COUNTER_NAMES = ("", "id", "index", "no", "nr", "point", "point_id", "t", "time", "timestamp")
SYDNEY_TIME = re.compile(r"\d{8}T\d{6}(\.\d+)?")
GROUPED_DIGITS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        if b"\0" in file.read(1024):
            raise PoemError("not UTF-8 text: it is a binary file, or was saved as UTF-16")
    return path.open(encoding="utf-8-sig", errors="replace")


@dataclass(frozen=True)
class _Dialect:
    separator: str | None
    decimal_comma: bool = False

    def split(self, line: str) -> list[str]:
        if self.separator is None and '"' not in line:
            return line.split()
        rows = csv.reader([line.rstrip("\n")], delimiter=self.separator or " ", skipinitialspace=True)
        return [cell.strip() for cell in next(rows, [])]

    def number(self, cell: str) -> float | None:
        try:
            return float((cell.replace(",", ".") if self.decimal_comma else cell).replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            return None

    def numeric_columns(self, line: str) -> list[int]:
        return [column for column, cell in enumerate(self.split(line)) if self.number(cell) is not None]


def read_text(path: Path) -> Cloud:
    with open_text(path) as file:
        lines = _bounded_lines(file)
        opening = list(islice(lines, 200))
        start, dialect = _find_first_point(opening)
        names = _column_names(opening[:start], opening[start], dialect)
        columns = _choose_columns(names, opening[start:], dialect)
        # A PTS file states the size of each scan in it, on a line of its own.
        claims = [int(line) for line in opening[:start] if line.strip().isdecimal()][-1:]
        is_pts = path.suffix.lower() == ".pts"
        width = max(len(names), len(dialect.split(opening[start])))
        parser = _Parser(dialect, list(columns.values()), width, claims if is_pts else None)
        while start and parser.is_faulty_point(opening[start - 1]):
            start -= 1
        table = parser.parse(chain(opening[start:], lines), start + 1)
    if is_pts:
        check_held(sum(claims), len(table))
    if "x" in columns:
        cloud = from_fields(dict(zip(columns, table.T, strict=True)))
        return replace(cloud, up=SYDNEY_UP) if names == list(SYDNEY_FIELDS) else cloud
    if table.shape[1] > 3 and len(table) > 3 and table[0, 0] in (0, 1) and (np.diff(table[:, 0]) == 1).all():
        raise PoemError("the first column counts the rows, so it may not be x; add a header line such as id,x,y,z")
    return from_table(table)


def _bounded_lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise PoemError(f"a line is longer than {MAX_LINE:,} characters; expected one point on each line")
        yield line


def _find_first_point(lines: list[str]) -> tuple[int, _Dialect]:
    """The first line with three numbers that is not a title, and how it is written."""
    for start, line in enumerate(lines):
        if COMMENT.match(line):
            continue
        for separator in SEPARATORS:
            dialect = _Dialect(separator, decimal_comma=True)
            cells, numeric = dialect.split(line), dialect.numeric_columns(line)
            if len(numeric) < 3 or (separator is None and any(cell.endswith(",") for cell in cells)):
                continue
            below = [row for row in lines[start + 1 :] if len(dialect.numeric_columns(row)) >= 3]
            is_title = len(numeric) < len(cells) and below and _disagree(dialect, line, below[0])
            if is_title or (start == 0 and separator and below and "." in below[0] and _numbers_columns(cells)):
                break
            if separator is None and len(numeric) < len(cells) and not below and start + 1 < len(lines):
                break
            sample = [dialect.split(row) for row in (line, *below)]
            return start, replace(dialect, decimal_comma=_has_decimal_commas(sample, dialect))
    example = next((line.strip()[:60] for line in reversed(lines) if line.strip()), "")
    raise PoemError(f"found no line with three numbers for x, y and z; the lines look like {example!r}")


def _numbers_columns(cells: list[str]) -> bool:
    """pandas heads unnamed columns with their numbers, and its index with nothing."""
    numbers = cells if cells[0] else cells[1:]
    return numbers == list(map(str, range(len(numbers))))


def _disagree(dialect: _Dialect, line: str, following: str) -> bool:
    """Whether `line` has words where the next row has numbers. One word among numbers is a fault, found later."""
    cells = dialect.split(line)
    words = [at for at, cell in enumerate(cells) if dialect.number(cell) is None and cell.lower() not in MISSING]
    clashes = set(words) & set(dialect.numeric_columns(following))
    return len(clashes) > 1 or (bool(clashes) and len(cells) != len(dialect.split(following)))


def _has_decimal_commas(rows: list[list[str]], dialect: _Dialect) -> bool:
    numbers = [cell for row in rows for cell in row if dialect.number(cell) is not None]
    with_commas = [cell for cell in numbers if "," in cell]
    grouped = with_commas and all(map(GROUPED_DIGITS.fullmatch, with_commas))
    if grouped and any("," not in cell for row in rows for cell in row[:3]):
        raise PoemError(f"the comma in {with_commas[0]} may mark decimals or thousands; save with decimal points")
    return bool(with_commas)


def _column_names(preamble: list[str], first_point: str, dialect: _Dialect) -> list[str]:
    """The header's names in lower case, without units. It may lie above a row of units, or inside a comment."""
    cells = dialect.split(first_point)
    if len(cells) == len(SYDNEY_FIELDS) and SYDNEY_TIME.fullmatch(cells[0]):
        return list(SYDNEY_FIELDS)
    candidates = []
    for line in reversed(preamble):
        bare = re.sub(r" *[(\[][^()\[\]]*[)\]]", "", line.lower().lstrip("#/% "))
        for header in (dialect, _Dialect(","), _Dialect(None)):
            names = [re.sub(r"\W+", "_", name).strip("_") for name in header.split(bare)]
            names = [re.sub(r"^(?:pos|position|points?|coord)_?([xyz])$|^([xyz])_\w+$", r"\1\2", n) for n in names]
            if any(set(axes) <= set(names) for axes in COORDINATE_NAMES):
                if len(names) == len(cells) or (header.separator and len(names) > len(cells)):
                    return names
                if header is dialect and header.separator and any(cells[len(names) :]):
                    raise PoemError(f"the header names {len(names)} columns but the first point has {len(cells)}")
                if header is dialect and header.separator:
                    return names
            if header is dialect and len(names) == len(cells) and any(names):
                candidates.append(names)
    return candidates[0] if candidates else []


def _choose_columns(names: list[str], lines: list[str], dialect: _Dialect) -> dict[str, int]:
    """The columns to read, x, y and z first. Those of a table that does not name its axes are named by number."""
    width = len(dialect.split(lines[0]))
    for axes in COORDINATE_NAMES:
        if set(axes) <= set(names):
            if repeated := [axis for axis in axes if names.count(axis) > 1]:
                raise PoemError(f"the header has more than one column for {repeated[0]}")
            known = {name for spellings in FIELD_NAMES.values() for spelling in spellings for name in spelling}
            others = {name: column for column, name in enumerate(names[:width]) if name in known}
            return {axis: names.index(name) for axis, name in zip("xyz", axes, strict=True)} | others
    if len(present := set(names) & set("xyz")) == 2:
        raise PoemError(f"the header has no column {(set('xyz') - present).pop()}")
    # A column of grouped digits is read too, so that it is refused and not silently passed over.
    numeric = sorted(
        {column for line in lines for column in dialect.numeric_columns(line) if column < width}
        | {column for column, cell in enumerate(dialect.split(lines[0])) if NUMBER_LIKE.fullmatch(cell)}
    )
    while names and len(numeric) > 3 and names[numeric[0]] in COUNTER_NAMES:
        numeric.pop(0)
    return {str(column): column for column in numeric}


@dataclass(frozen=True)
class _Parser:
    dialect: _Dialect
    columns: list[int]
    width: int
    claims: list[int] | None

    def parse(self, lines: Iterator[str], number: int) -> np.ndarray:
        table = np.empty((0, len(self.columns)))
        while block := list(islice(lines, LINES_AT_ONCE)):
            rows = self._parse_regular(block)
            if rows is None:
                parsed = (self._parse_line(line, at) for at, line in enumerate(block, number))
                rows = np.array([row for row in parsed if row]).reshape(-1, len(self.columns))
            held = len(table)
            check_count(held + len(rows))
            table.resize((held + len(rows), len(self.columns)), refcheck=False)
            table[held:] = rows
            number += len(block)
        return table

    def is_faulty_point(self, line: str) -> bool:
        """Whether a line is a point with a missing or unreadable value, and not a title."""
        cells = self.dialect.split(line)
        others = [cell for cell in cells if self.dialect.number(cell) is None]
        words = [cell for cell in others if cell.lower() not in MISSING]
        if COMMENT.match(line) or len(cells) != self.width or len(cells) - len(others) < 2 or len(words) > 1:
            return False
        is_title = self.dialect.separator is None and words and words[0].rstrip(":").isalpha()
        return not is_title and not _numbers_columns(cells)

    def _parse_regular(self, block: list[str]) -> np.ndarray | None:
        """NumPy's fast parser, or None if some line needs a closer look."""
        separator = self.dialect.separator
        if self.dialect.decimal_comma and separator != ",":
            block = [line.replace(",", ".") for line in block]
        if any(map(SUMMARY_ROW.match, block[-4:])) or any(len(line.split(separator)) > self.width for line in block):
            return None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a block of blank lines
                return np.loadtxt(block, delimiter=separator, usecols=self.columns, comments=None, ndmin=2)
        except ValueError:
            return None

    def _parse_line(self, line: str, number: int) -> list[float] | None:
        cells = self.dialect.split(line)
        if COMMENT.match(line) or SUMMARY_ROW.match(line) or not any(cells):
            return None
        if self.claims is not None and line.strip().isdecimal():
            self.claims.append(int(line))
            return None
        if len(cells) <= max(self.columns) or any(cells[self.width :]):
            raise PoemError(f"line {number} has {len(cells)} values, not {self.width}: {line.strip()[:60]!r}")
        row = []
        for cell in (cells[column] for column in self.columns):
            value = np.nan if cell.lower() in MISSING else self.dialect.number(cell)
            if value is None:
                raise PoemError(f"line {number}: {cell[:40]!r} is not a plain number")
            row.append(value)
        return row
