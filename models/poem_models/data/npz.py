"""NAME_train.npz, NAME_val.npz and NAME_test.npz, or one .npz file that is not divided."""

import re
import zipfile
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from poem_models.data.scans import Scans, check_size
from poem_models.data.source import SPLIT_WORDS, Source, describe, numbered, pick_channels, uniform
from poem_runtime.errors import PoemError
from poem_runtime.format.description import CHANNEL_WIDTHS, Description, Preprocessing, Scene, require_choice

NAME = re.compile(rf"(.*?)_?({'|'.join(SPLIT_WORDS)})\.npz", re.IGNORECASE)
TILES_JUDGED = 200
NORMALISED_REACH = 1.05  # of a cloud in the unit sphere or cube, with its jitter


def find(path: Path) -> Source | None:
    if path.is_file() and path.suffix.lower() != ".npz":
        return None
    groups: dict[str, dict[str, Path]] = {}
    for file in sorted((path if path.is_dir() else path.parent).iterdir()):
        if (match := NAME.fullmatch(file.name)) and not file.name.startswith("."):
            groups.setdefault(match[1], {})[SPLIT_WORDS[match[2].lower()]] = file
    if path.is_dir() and len(groups) > 1:
        raise PoemError(f"the folder holds several data sets ({', '.join(groups)}); name one of their files")
    if path.is_dir():
        return _source(*groups.popitem(), None) if groups else None
    if (match := NAME.fullmatch(path.name)) and match[1] in groups:
        return _source(match[1], groups[match[1]], SPLIT_WORDS[match[2].lower()])
    return _source(path.stem, {"all": path}, None)


def _source(name: str, files: dict[str, Path], named_split: str | None) -> Source:
    def read(split: str, wanted: Preprocessing) -> Scans:
        with _open(files[split]) as arrays:
            points = pick_channels(arrays["points"], _channels(arrays), wanted.channels)
            parts = arrays.get("parts")
            is_scenes = parts is not None and "part_offsets" not in arrays
            if not is_scenes and "labels" not in arrays:
                raise PoemError(f"{files[split].name} has no array 'labels'")
            labels = np.zeros(len(points), np.int64) if is_scenes else arrays["labels"].ravel()
            if "class_names" in arrays:
                names = arrays["class_names"].astype(str).tolist()
            else:
                names = max((_numbers(file, "parts" if is_scenes else "labels") for file in files.values()), key=len)
            offsets = arrays["part_offsets"].tolist() if parts is not None and not is_scenes else None
            # ShapeNet's models stand along y.
            up = str(arrays["up"]) if "up" in arrays else "y" if "shapenet" in name.lower() else "z"
            sizes, units = _per_cloud(arrays, "num_points", len(points)), _per_cloud(arrays, "radius", len(points))
            if units is not None and points.dtype.kind == "i":
                units = units / np.iinfo(points.dtype).max
            states_up = "up" in arrays or up != "z"
        description = describe(name, names, up, offsets)
        if is_scenes:
            description = Description(name, "segment", description.labels, preprocessing=description.preprocessing)
            if up == "z" and units is None and (side := _tile_side(points, sizes)):
                description = replace(description, scene=Scene(tuple(range(len(names))), grid=side, frame="blocks"))
        scans = uniform(points, labels, parts, description, sizes, units)
        return replace(scans, up=up if states_up else None, scanned=sizes is not None)

    with _open(files[named_split] if named_split else next(iter(files.values()))) as arrays:
        return Source(tuple(files), read, named_split, _channels(arrays))


def _tile_side(points: np.ndarray, sizes: np.ndarray | None) -> float | None:
    """The side of the squares that the clouds were cut as, unless they are objects or have lost their real size."""
    chosen = np.unique(np.linspace(0, len(points) - 1, TILES_JUDGED).astype(int))
    clouds = [points[at, : None if sizes is None else int(sizes[at]), :2].astype(np.float64) for at in chosen]
    lows, highs = (np.array([end.reduce(cloud) for cloud in clouds]) for end in (np.fmin, np.fmax))
    side = float(np.median(highs - lows))
    are_squares = np.mean((abs(highs - lows - side) < side / 10).all(1)) >= 0.8
    is_real_size = max(abs(lows).max(), abs(highs).max()) > NORMALISED_REACH
    return float(f"{side:.2g}") if are_squares and is_real_size and side < 1000 else None


def _open(file: Path) -> np.lib.npyio.NpzFile:
    """NumPy allocates what an array's header claims, so the claims are checked first."""
    if not zipfile.is_zipfile(file):
        raise PoemError(f"{file.name} is {'not an .npz file, or is truncated' if file.stat().st_size else 'empty'}")
    with zipfile.ZipFile(file) as archive:
        if "points.npy" not in archive.namelist():
            raise PoemError(f"{file.name} has no array 'points'")
        for member in archive.infolist():
            with archive.open(member) as stream:
                if member.filename.endswith(".npy") and np.lib.format.read_magic(stream) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
                    check_size(prod(shape[:1]), prod(shape[1:2]))
                    if not dtype.hasobject and prod(shape) * dtype.itemsize > member.file_size:
                        raise PoemError(f"{file.name} is truncated: {member.filename} claims the shape {shape}")
    return np.load(file, allow_pickle=False)


def _channels(arrays: np.lib.npyio.NpzFile) -> tuple[str, ...]:
    channels = tuple(arrays["channels"].astype(str).ravel().tolist()) if "channels" in arrays else ()
    for channel in channels:
        require_choice("channel", channel, tuple(CHANNEL_WIDTHS))
    return channels


def _per_cloud(arrays: np.lib.npyio.NpzFile, key: str, clouds: int) -> np.ndarray | None:
    if key not in arrays:
        return None
    values = arrays[key].astype(np.float64).ravel()
    if len(values) != clouds or not (np.isfinite(values) & (values > 0)).all():
        raise PoemError(f"expected {key!r} to hold a positive number for each of {clouds:,} clouds")
    return values


def _numbers(file: Path, key: str) -> list[str]:
    with _open(file) as arrays:
        return numbered(arrays[key])
