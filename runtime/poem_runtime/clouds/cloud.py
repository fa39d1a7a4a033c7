"""A cloud in memory, and the steps that every reader shares. Readers raise causes; `read_cloud` adds the file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from poem_runtime.errors import PoemError

MAX_POINTS = 200_000_000
ROWS_IN_CACHE = 1 << 14
POINTS_AT_ONCE = 1 << 17

SPELLINGS = {
    "normals": ("nx ny nz", "normal_x normal_y normal_z", "normalx normaly normalz", "normals_0 normals_1 normals_2"),
    "colors": ("red green blue", "r g b", "diffuse_red diffuse_green diffuse_blue", "rf gf bf", "rgb_0 rgb_1 rgb_2"),
    "intensity": ("intensity", "scalar_intensity", "reflectance", "reflectivity", "i"),
}
FIELD_NAMES = {channel: [spelling.split() for spelling in spellings] for channel, spellings in SPELLINGS.items()}
# CloudCompare puts "scalar_" before these. Where a file has several, the earliest here counts.
CLASS_FIELDS = ("label", "labels", "class", "classification", "semantic", "semantic_label", "sem_class", "class_id")
RETURN_FIELDS = (("return_number", "number_of_returns"), ("returnnumber", "numberofreturns"))
METRES, DEGREES = (1.0, 1.0, 1.0), (0.0, 0.0, 1.0)
PER_POINT = ("points", "normals", "colors", "intensity", "extra", "classes", "returns")


@dataclass(frozen=True, eq=False)
class Cloud:
    """A file's finite points or vertices in their own coordinates and order, with what the file says about each."""

    points: np.ndarray  # float64 (n, 3)
    normals: np.ndarray | None = None  # float32 (n, 3)
    colors: np.ndarray | None = None  # uint8 (n, 3)
    intensity: np.ndarray | None = None  # (n,), in the file's own type and scale
    extra: np.ndarray | None = None  # (n, k): the columns after x, y and z of a file that does not name them
    faces: np.ndarray | None = None  # (m, 3): a mesh's triangles, as rows of `points`
    non_finite: int = 0  # points left out for a NaN or an infinity
    organised: bool = False  # stored as a sensor's grid, where (0, 0, 0) stands for a missing return
    up: str | None = None  # the upright axis, where the format fixes one
    withheld: int = 0  # points left out because the file marks them as not to be used. Readers make them NaN
    kept: np.ndarray | None = None  # bool, for each row of the file: whether it is in `points`. None if all are
    classes: np.ndarray | None = None  # (n,): the file's own class codes, in its own type
    returns: np.ndarray | None = None  # uint8 (n, 2): which return of its pulse a point is, and how many that had
    units: tuple[float, float, float] = METRES  # the metres in one unit of x, y and z, where the file says; or DEGREES

    def __len__(self) -> int:
        return len(self.points)

    @property
    def left_out(self) -> int:
        return self.non_finite + self.withheld

    @property
    def rows(self) -> int:
        """The rows of the file, with those that were left out."""
        return len(self) if self.kept is None else len(self.kept)

    @property
    def in_metres(self) -> np.ndarray:
        """The points, for a model that knows real sizes."""
        if self.units == DEGREES:
            raise PoemError("x and y are degrees, not lengths; project the scan first, for example with PDAL")
        return self.points if self.units == METRES else self.points * self.units

    def select(self, chosen: np.ndarray) -> "Cloud":
        """The points that a mask or indices choose, without faces or their places in the file."""
        arrays: dict[str, Any] = {
            name: values[chosen] for name in PER_POINT if (values := getattr(self, name)) is not None
        }
        return replace(self, faces=None, kept=None, **arrays)

    def per_row(self, values: np.ndarray, fill: float = -1) -> np.ndarray:
        """From a value for each point to one for each row of the file, with `fill` in the rows that were left out."""
        if self.kept is None:
            return values
        rows = np.full((len(self.kept), *values.shape[1:]), fill, values.dtype)
        rows[self.kept] = values
        return rows


def joined(blocks: Sequence[Cloud]) -> Cloud:
    """One cloud from blocks that have the same channels."""
    if len(blocks) == 1:
        return blocks[0]
    names = [name for name in PER_POINT if getattr(blocks[0], name) is not None]
    arrays: dict[str, Any] = {name: np.concatenate([getattr(block, name) for block in blocks]) for name in names}
    counts: dict[str, Any] = {
        name: sum(getattr(block, name) for block in blocks) for name in ("non_finite", "withheld")
    }
    masks = [np.ones(len(block), bool) if block.kept is None else block.kept for block in blocks]
    return replace(blocks[0], **arrays, **counts, kept=np.concatenate(masks) if any(counts.values()) else None)


def check_count(count: int, what: str = "points") -> None:
    if count < 0:
        raise PoemError(f"the header claims {count} {what}")
    if count > MAX_POINTS:
        raise PoemError(f"{count:,} {what} are more than the limit of {MAX_POINTS:,} a file")


def check_held(claimed: int, held: int, what: str = "points") -> None:
    if held < claimed:
        raise PoemError(f"truncated: the header claims {claimed:,} {what} but the file holds {max(held, 0):,}")


def map_records(path: Path, dtype: np.dtype, count: int, offset: int = 0, what: str = "points") -> np.ndarray:
    """A view of `count` records in a file, once it is certain that the file holds them."""
    check_held(count, (path.stat().st_size - offset) // max(dtype.itemsize, 1), what)
    return np.asarray(np.memmap(path, dtype, "r", offset, (count,))) if count else np.empty(0, dtype)


def side_by_side(columns: Sequence[np.ndarray], dtype: type) -> np.ndarray:
    """Strided columns as one array. Working in blocks reads each record from memory once, not once a column."""
    result: np.ndarray = np.empty((len(columns[0]), len(columns)), dtype)
    for first in range(0, len(result), ROWS_IN_CACHE):
        block = slice(first, first + ROWS_IN_CACHE)
        for position, column in enumerate(columns):
            result[block, position] = column[block]
    return result


def to_colors(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Red, green and blue as bytes, from fractions, bytes or 16-bit values."""
    if columns[0].dtype == np.uint8:
        return side_by_side(columns, np.uint8)
    largest = max(np.fmax.reduce(column, initial=0) for column in columns)
    scale = 255 if largest <= 1 and columns[0].dtype.kind == "f" else 1 if largest <= 255 else 255 / 65535
    result = np.empty((len(columns[0]), 3), np.uint8)
    for first in range(0, len(result), ROWS_IN_CACHE):
        block = slice(first, first + ROWS_IN_CACHE)
        scaled = side_by_side([column[block] for column in columns], np.float32) * scale + 0.5
        result[block] = np.fmin(np.fmax(scaled, 0), 255)
    return result


def from_fields(fields: Mapping[str, np.ndarray]) -> Cloud:
    """A cloud from columns with lower-case names."""
    if missing := [axis for axis in "xyz" if axis not in fields]:
        raise PoemError(f"there is no field {missing[0]}, only {', '.join(fields) or 'none'}")

    def find(channel: str) -> list[np.ndarray] | None:
        return next(([fields[n] for n in names] for names in FIELD_NAMES[channel] if set(names) <= set(fields)), None)

    def copied(column: np.ndarray) -> np.ndarray:
        return np.array(column, column.dtype.newbyteorder("="))

    normals, colors, intensity = find("normals"), find("colors"), find("intensity")
    scalars = {name.removeprefix("scalar_"): column for name, column in fields.items() if column.ndim == 1}
    classes = next((scalars[name] for name in CLASS_FIELDS if name in scalars), None)
    returns = next(([scalars[name] for name in names] for names in RETURN_FIELDS if set(names) <= set(scalars)), None)
    return Cloud(
        side_by_side([fields[axis] for axis in "xyz"], np.float64),
        side_by_side(normals, np.float32) if normals else None,
        to_colors(colors) if colors else None,
        copied(intensity[0]) if intensity else None,
        classes=None if classes is None else copied(classes),
        returns=side_by_side(returns, np.uint8) if returns else None,
    )


def field_blocks(fields: Mapping[str, np.ndarray]) -> Iterator[Cloud]:
    """`from_fields` for a block of rows at a time."""
    for first in range(0, len(fields.get("x", "x")), POINTS_AT_ONCE):
        yield from_fields({name: column[first : first + POINTS_AT_ONCE] for name, column in fields.items()})


def unpack_colors(fields: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """PCL and ROS keep a colour in the bytes of one 32-bit field, whatever its type."""
    packed = fields.get("rgb", fields.get("rgba"))
    if packed is None or packed.itemsize != 4 or packed.ndim != 1:
        return dict(fields)
    octets = packed[:, None].view(np.uint8).T
    return {
        **fields,
        **dict(zip(("blue", "green", "red"), octets[:: -1 if packed.dtype.str[0] == ">" else 1], strict=False)),
    }


def named_fields(records: np.ndarray) -> dict[str, np.ndarray]:
    return {name.lower(): records[name] for name in records.dtype.names or ()}


def from_table(table: np.ndarray) -> Cloud:
    """A cloud from unnamed columns: x, y and z, then whatever `guess_channels` makes of the rest."""
    fields = dict(zip("xyz", table.T, strict=False))
    if table.shape[1] == 3:
        return Cloud(np.array(table, np.float64, order="C"))
    for channel, first in guess_channels(table).items():
        fields.update(zip(FIELD_NAMES[channel][0], table.T[first:], strict=False))
    return replace(from_fields(fields), extra=side_by_side(list(table.T[3:]), np.float32))


def guess_channels(table: np.ndarray) -> dict[str, int]:
    """The first column of each channel in the usual orders: xyz, then perhaps intensity, then colours and normals."""
    sample = table[:: max(1, len(table) // 1000)].astype(np.float64)
    sample = sample[np.isfinite(sample).all(1)]
    width = table.shape[1]

    def triple(first: int) -> str | None:
        values = sample[:, first : first + 3]
        if values.shape[1] < 3 or not len(values):
            return None
        if is_unit(values):
            return "normals"
        highest = 65535 if is_whole(values) else 255
        return "colors" if 0 <= values.min() <= values.max() <= highest else None

    found = {"intensity": 3} if width == 4 else {}
    if triple(3) != "normals" and triple(4):
        intensity_first = triple(3) is None or triple(4) == "normals" or _starts_with_intensity(sample[:, 3:7])
        if intensity_first is None:
            return {}
        found = {"intensity": 3} if intensity_first else {}
    for first in range(3 + len(found), min(width, 9), 3):
        if channel := triple(first):
            found.setdefault(channel, first)
    return found


def _starts_with_intensity(four: np.ndarray) -> bool | None:
    """Tells `intensity r g b` from `r g b label` by which end is unlike the middle two. None if both are."""
    middle = four[:, 1:3]
    variety = min(len(np.unique(column)) for column in middle.T)
    full_scale = next(scale for scale in (1, 255, 65535) if middle.max() <= scale)

    def is_unlike(column: np.ndarray) -> bool:
        out_of_scale = not middle.max(0).min() / 4 <= column.max() <= full_scale
        return out_of_scale or is_whole(column) != is_whole(middle) or 2 * len(np.unique(column)) <= variety

    first, last = is_unlike(four[:, 0]), is_unlike(four[:, 3])
    return None if first and last else not last


def is_whole(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())


def is_unit(vectors: np.ndarray) -> bool:
    lengths = np.linalg.norm(vectors, axis=1)
    return bool(lengths.any() and np.mean(abs(lengths[lengths > 0] - 1) < 0.02) > 0.9)


def triangulate(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Fans of triangles for polygons whose corners follow one another in one array."""
    if (sizes == 3).all():
        return corners.reshape(-1, 3)
    sizes = sizes.astype(np.int64)
    fans = np.maximum(sizes - 2, 0)
    hubs = np.repeat(np.cumsum(sizes) - sizes, fans)
    spokes = hubs + 1 + np.arange(len(hubs)) - np.repeat(np.cumsum(fans) - fans, fans)
    return corners[np.stack([hubs, spokes, spokes + 1], 1)]


def finite_rows(values: np.ndarray) -> np.ndarray | None:
    """A mask of the rows that hold no NaN or infinity, or None if that is all of them."""
    mask = None
    for first in range(0, len(values), ROWS_IN_CACHE):
        finite = np.isfinite(values[first : first + ROWS_IN_CACHE])
        if not finite.all():
            mask = np.ones(len(values), bool) if mask is None else mask
            mask[first : first + ROWS_IN_CACHE] = np.logical_and.reduce(list(finite.T))
    return mask


def keep_finite(cloud: Cloud) -> Cloud:
    """Check a freshly read cloud, and leave out its non-finite points and the faces that touch them."""
    check_count(len(cloud))
    faces = cloud.faces if cloud.faces is not None and len(cloud.faces) else None
    if faces is not None and not 0 <= faces.min() <= faces.max() < len(cloud):
        raise PoemError(f"a face uses a vertex that is not among the {len(cloud):,} in the file")
    found = without_gaps(replace(cloud, faces=faces))
    check_some_kept(len(cloud), len(found), cloud.withheld)
    return found


def check_some_kept(rows: int, kept: int, withheld: int) -> None:
    if not rows:
        raise PoemError("there are no points")
    if not kept:
        raise PoemError(f"none of the {rows:,} points is {'finite and not withheld' if withheld else 'finite'}")


def without_gaps(cloud: Cloud) -> Cloud:
    """What `keep_finite` leaves, which may be nothing. The cloud's own points are overwritten."""
    finite, faces = finite_rows(cloud.points), cloud.faces
    if finite is None:
        return cloud
    if faces is not None:
        faces = (np.cumsum(finite) - 1)[faces[finite[faces].all(1)]]
    # Closing the gaps in place spares a second copy of the largest array.
    kept = 0
    for first in range(0, len(cloud), ROWS_IN_CACHE):
        block = cloud.points[first : first + ROWS_IN_CACHE].compress(finite[first : first + ROWS_IN_CACHE], 0)
        cloud.points[kept : kept + len(block)] = block
        kept += len(block)
    non_finite = len(cloud) - kept - cloud.withheld
    others = replace(cloud, points=finite).select(finite)
    return replace(others, points=cloud.points[:kept], faces=faces, non_finite=non_finite, kept=finite)
