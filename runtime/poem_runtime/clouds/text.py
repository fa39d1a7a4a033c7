"""Text tables (XYZ, PTS, ASC, CSV, TXT), as scanners, scripts and spreadsheets write them."""

import csv
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from poem_runtime.clouds.cloud import Cloud, check_count, check_held, from_fields
from poem_runtime.clouds.columns import Columns, from_unnamed
from poem_runtime.clouds.headers import find_axes, is_known, is_numbered, named_columns, plain_name
from poem_runtime.clouds.numerals import LINES_AT_ONCE, NOT_FINITE, bounded_lines, open_text
from poem_runtime.clouds.raw import SYDNEY_FIELDS, SYDNEY_UP
from poem_runtime.errors import PoemError

SEPARATORS = (";", "\t", "|", ",", None)  # None is any run of white space
COMMENT = re.compile(r"\s*(//|%|#(?![A-Z/0]+[!?]|N/A))")  # #DIV/0! and #N/A are a spreadsheet's values
SUMMARY_ROW = re.compile(r"\W*(total|sum|mean|average)\b", re.IGNORECASE)
NUMBER_LIKE = re.compile(r"[-+(]?\d[\d\s.,']*[-)]?")
MISSING = ("", "na", "n/a", "#n/a", "null", "none")
COUNTER_NAMES = ("", "id", "index", "no", "nr", "point", "point_id", "t", "time", "timestamp")
SYDNEY_TIME = re.compile(r"\d{8}T\d{6}(\.\d+)?")
GROUPED_DIGITS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
HEADER_LEAD = re.compile(r"^[#/% ]*(?:(?:columns|fields|format|header)(?::\s*| +(?=\w)))?", re.IGNORECASE)
COLMAP_HEADER = "POINT3D_ID, X, Y, Z, R, G, B, ERROR, TRACK[]"
# The columns that a suffix stands for, in a table of that width with no header.
SUFFIX_NAMES = {".xyzrgb": "x y z r g b", ".xyzn": "x y z nx ny nz", ".pts": "x y z i r g b"}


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
            return np.nan if NOT_FINITE.fullmatch(cell) else None

    def numeric_columns(self, line: str) -> list[int]:
        return [column for column, cell in enumerate(self.split(line)) if self.number(cell) is not None]


def read_text(path: Path, given: Columns) -> Cloud:
    suffix = path.suffix.lower()
    with open_text(path) as file:
        lines = bounded_lines(file)
        opening = list(islice(lines, 200))
        if opening and opening[0].lower().split()[:1] == ["ncols"]:
            raise PoemError("this is an ESRI grid of heights; convert it with: gdal_translate -of XYZ FILE FILE.xyz")
        start, dialect = _find_first_point(opening)
        cells = dialect.split(opening[start])
        # COLMAP ends each row with a list, of any length, of the images that see the point.
        is_colmap = any(COLMAP_HEADER in line for line in opening[:start])
        names = list("_xyzrgb") if is_colmap else _column_names(opening[:start], cells, dialect, given)
        if not names and len(usual := SUFFIX_NAMES.get(suffix, "").split()) == len(cells):
            names = usual
        columns = _choose_columns(names, given, opening[start:], dialect)
        # A PTS file states the size of each scan in it, on a line of its own.
        claims = [int(line) for line in opening[:start] if line.strip().isdecimal()][-1:] if suffix == ".pts" else None
        parser = _Parser(dialect, list(columns.values()), None if is_colmap else max(len(names), len(cells)), claims)
        while start and parser.is_faulty_point(opening[start - 1]):
            start -= 1
        table = parser.parse(chain(opening[start:], lines), start + 1)
    check_held(sum(claims or ()), len(table))
    if "x" not in columns:
        return from_unnamed(table, given)
    cloud = from_fields(dict(zip(columns, table.T, strict=True)))
    return replace(cloud, up=SYDNEY_UP) if names == list(SYDNEY_FIELDS) else cloud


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


def _column_names(preamble: list[str], cells: list[str], dialect: _Dialect, given: Columns) -> list[str]:
    """The header's names, if there is a header. It may lie above a row of units, or inside a comment."""
    if len(cells) == len(SYDNEY_FIELDS) and SYDNEY_TIME.fullmatch(cells[0]):
        return list(SYDNEY_FIELDS)
    candidates = []
    for line in reversed(preamble):
        bare = re.sub(r" *[(\[][^()\[\]]*[)\]]", "", HEADER_LEAD.sub("", line))
        for header in (dialect, _Dialect(","), _Dialect(None)):
            names = [plain_name(name) for name in header.split(bare)]
            if all(find_axes(names)):
                if len(names) == len(cells) or (header.separator and len(names) > len(cells)):
                    return names
                if header is dialect and header.separator and any(cells[len(names) :]):
                    raise PoemError(f"the header names {len(names)} columns but the first point has {len(cells)}")
                if header is dialect and header.separator:
                    return names
                if not given.names and (aligned := _aligned(names, len(cells))):
                    return aligned
            # Words between spaces, or before empty cells, may as well be a title.
            is_header = sum(map(is_known, names)) > 1 or (header.separator and sum(map(bool, names)) >= 3)
            fits = len(names) == len(cells) or (header.separator and not any(cells[len(names) :]))
            if fits and is_header and (header is dialect or any(map(is_known, names))):
                candidates.append(names + [""] * (len(cells) - len(names)))
    return max(candidates, key=lambda names: sum(map(is_known, names)), default=[])


def _aligned(words: list[str], width: int) -> list[str] | None:
    """Names between spaces may hold spaces too, as in `Point ID X Y Z`. The end that has only known ones is sure."""
    first_axis = min(columns[0] for columns in find_axes(words))
    if len(words) > width and len(words) - first_axis <= width and all(map(is_known, words[first_axis:])):
        if not all(map(is_known, words[-width:])):
            raise PoemError(
                f"{' '.join(words)[:60]!r} may be a title or a header; name the columns, as in --columns t,x,y,z"
            )
        return words[-width:]
    return words if len(words) < width and first_axis and all(map(is_known, words)) else None


def _choose_columns(names: list[str], given: Columns, lines: list[str], dialect: _Dialect) -> dict[str, int]:
    """The columns to read, x, y and z first. Those of a table that does not name its axes are named by number."""
    width = len(dialect.split(lines[0]))
    if len(given.names) == 3 and set(given.names) <= set(names):
        return named_columns(names[:width], given.names)
    # In a table that is wider than it is long, the given names may be those of the rows.
    if given.names and (names or width <= len(lines) or len(dialect.numeric_columns(lines[0])) < width):
        return given.positions(width)
    if all(find_axes(names)):
        return named_columns(names[:width])
    # A column of grouped digits is read too, so that it is refused and not silently passed over.
    numeric = sorted(
        {column for line in lines for column in dialect.numeric_columns(line) if column < width}
        | {column for column, cell in enumerate(dialect.split(lines[0])) if NUMBER_LIKE.fullmatch(cell)}
    )
    is_only_choice = sum(bool(names[column]) for column in numeric) <= 3 if names else False
    while names and len(numeric) > 3 and names[numeric[0]] in COUNTER_NAMES:
        numeric.pop(0)
    heads = [names[column] for column in numeric] if names else []
    if heads and not is_numbered(heads) and (not is_only_choice or any(map(is_known, heads))):
        return named_columns(names)
    return {str(column): column for column in numeric}


@dataclass(frozen=True)
class _Parser:
    dialect: _Dialect
    columns: list[int]
    width: int | None  # None if rows may go on for any length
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
        if any(map(SUMMARY_ROW.match, block[-4:])):
            return None
        # Reading every column, NumPy itself checks that rows are alike; reading some, it passes over spare cells.
        some = None if len(self.columns) == self.width else self.columns
        if some and self.width and any(len(line.split(separator)) > self.width for line in block):
            return None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a block of blank lines
                rows = np.loadtxt(block, delimiter=separator, usecols=some, comments=None, ndmin=2)
        except ValueError:
            return None
        return rows if some else rows[:, self.columns] if rows.shape[1] == self.width else None

    def _parse_line(self, line: str, number: int) -> list[float] | None:
        cells = self.dialect.split(line)
        if COMMENT.match(line) or SUMMARY_ROW.match(line) or not any(cells):
            return None
        if self.claims is not None and line.strip().isdecimal():
            self.claims.append(int(line))
            return None
        if len(cells) <= max(self.columns) or (self.width and any(cells[self.width :])):
            expected = self.width or len(self.columns)
            raise PoemError(f"line {number} has {len(cells)} values, not {expected}: {line.strip()[:60]!r}")
        row = []
        for cell in (cells[column] for column in self.columns):
            value = np.nan if cell.lower() in MISSING else self.dialect.number(cell)
            if value is None:
                raise PoemError(f"line {number}: {cell[:40]!r} is not a plain number")
            row.append(value)
        return row
