"""Tables with no header: what the user says about their columns, and when they have to say it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from poem_runtime.clouds.cloud import Cloud, check_count, from_fields, from_table, guess_channels, is_unit, is_whole
from poem_runtime.clouds.headers import find_axes, named_columns, plain_name
from poem_runtime.errors import PoemError

MAX_COLUMNS = 64
USUAL_COLUMNS = 16
ROWS_JUDGED = 1 << 14

ColumnsLike = int | str | Sequence[str] | None


@dataclass(frozen=True)
class Columns:
    """How many values a point has, and perhaps their names. Nothing is known if the count is None."""

    count: int | None = None
    names: tuple[str, ...] = ()

    @classmethod
    def parse(cls, given: ColumnsLike) -> "Columns":
        """From a count such as 6, or names such as "id,y,x,z"."""
        if given is None:
            return cls()
        if isinstance(given, int | np.integer) or str(given).lstrip("-").isdecimal():
            if not 3 <= (count := int(str(given))) <= MAX_COLUMNS:
                raise PoemError(f"a point has 3 to {MAX_COLUMNS} columns, not {given}")
            return cls(count)
        names = tuple(map(plain_name, given.split(",") if isinstance(given, str) else given))
        return cls(len(names), names)

    def positions(self, width: int) -> dict[str, int]:
        """The columns to read in a table of that width. Names may stop before its end."""
        if len(self.names) > width:
            raise PoemError(f"--columns names {len(self.names)} columns, but a point has {width}")
        if any(len(columns) != 1 for columns in find_axes(self.names)):
            raise PoemError(f"--columns needs x, y and z once each, as in id,y,x,z, not {','.join(self.names)}")
        return named_columns(self.names)

    def cloud(self, table: np.ndarray) -> Cloud:
        """A cloud from a table with a row for each point."""
        if not self.names:
            return from_table(table)
        return from_fields({name: table[:, at] for name, at in self.positions(table.shape[1]).items()})


def from_unnamed(table: np.ndarray, given: Columns) -> Cloud:
    """A cloud from a file's table, whose points may be its rows or its columns. Refused if that or x is in doubt."""
    table = table.T if _points_are_columns(table, given) else table
    check_count(len(table))
    if not given.names and (doubt := _doubt_about_x(table)):
        raise PoemError(f"{doubt}; name the columns, as in --columns id,x,y,z or --columns x,y,z")
    return given.cloud(table)


def _points_are_columns(table: np.ndarray, given: Columns) -> bool:
    rows, width = table.shape
    if given.count == width:
        return False
    if given.count == rows and (width > USUAL_COLUMNS or not given.names):
        return True
    if 3 <= rows <= MAX_COLUMNS < width or (rows == 3 and width > USUAL_COLUMNS):
        return True
    if not 3 <= width <= MAX_COLUMNS or (rows < 3 and width > USUAL_COLUMNS):
        advice = "; a depth image must be turned into points with the camera's intrinsics" * (
            rows > MAX_COLUMNS < width
        )
        raise PoemError(f"expected one cloud of shape (points, 3) or with more columns, found {table.shape}{advice}")
    if 3 <= rows < width and width > 6 and not given.names:
        explained = sum(1 if channel == "intensity" else 3 for channel in guess_channels(table))
        if width - 3 - explained > 1:
            raise PoemError(
                f"a table of {rows} rows and {width} columns may hold its points either way; "
                f"give the values for each point: --columns {rows} or --columns {width}"
            )
    return False


def _doubt_about_x(table: np.ndarray) -> str | None:
    """Why the first three columns may not be the coordinates, if other columns could be."""
    if table.shape[1] < 4:
        return None
    sample = table[:ROWS_JUDGED, :10].astype(np.float64)
    sample = sample[np.isfinite(sample[:, :4]).all(1) & sample[:, :4].any(1)]
    if not len(sample):
        return None
    first, fourth, steps = sample[:, 0], sample[:, 3], np.diff(sample[:, 0])
    fractional = [not is_whole(column) for column in sample.T[1:4]]
    if abs(first).min() > 1e9 > abs(sample[:, 1:4]).max():
        return "the first column looks like a time, so it may not be x"
    if is_whole(first) and len(sample) > 1 and (steps == 1).all() and (len(sample) > 3 or all(fractional)):
        return "the first column counts the rows, so it may not be x"
    if len(sample) <= 3:
        return None
    if is_whole(first) and (all(fractional) or (steps > 0).all() or (any(fractional[:2]) and _is_distinct(first))):
        return "the first column looks like point numbers, so it may not be x"
    channels = guess_channels(sample)
    starts_triple = 3 in (channels.get("colors"), channels.get("normals"))
    is_intensity = not fractional[2] or 0 <= fourth.min() <= fourth.max() <= 1
    if len(sample) > 8 and steps.min() >= 0 < steps.max() and not (starts_triple or is_intensity):
        return "the first column only rises, like a time, so it may not be x"
    if table.shape[1] >= 6 and all(not is_whole(column) for column in sample.T[3:6]) and not is_unit(sample[:, 3:6]):
        are_colors = is_whole(sample[:, :3]) and 0 <= sample[:, :3].min() <= sample[:, :3].max() <= 255
        if (are_colors or is_unit(sample[:, :3])) and not 0 <= sample[:, 3:6].min() <= sample[:, 3:6].max() <= 1:
            return f"the first three columns look like {'colours' if are_colors else 'normals'}, not x, y and z"
    return None


def _is_distinct(values: np.ndarray) -> bool:
    return len(np.unique(values)) == len(values)
