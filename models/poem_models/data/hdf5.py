"""The HDF5 releases of ModelNet40, ShapeNetPart and ScanObjectNN. All of them stand along y."""

import json
import re
from pathlib import Path

import numpy as np

from poem_models.data import shapenet
from poem_models.data.scans import Scans, check_size
from poem_models.data.source import SPLIT_WORDS, Source, describe, numbered, pick_channels, uniform
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Preprocessing

SUFFIXES = (".h5", ".hdf5")
# "ply_data_train0" and "training_objectdataset_augmentedrot_scale75": a split, perhaps a shard, and the variant.
NAME = re.compile(rf"(.*?)(?<![a-z])({'|'.join(SPLIT_WORDS)})(?![a-z])(?:_?\d+)?(.*)")
SCAN_OBJECTS = "bag bin box cabinet chair desk display door shelf table bed pillow sink sofa toilet"


def find(path: Path) -> Source | None:
    if path.is_file() and path.suffix.lower() not in SUFFIXES:
        return None
    folder = path if path.is_dir() else path.parent
    if path.is_dir() and (path / "main_split").is_dir():
        folder = path / "main_split"
    variants: dict[tuple[str, str], dict[str, list[Path]]] = {}
    for file in sorted(folder.iterdir()):
        if file.suffix.lower() in SUFFIXES and file.name[0] != "." and (match := NAME.fullmatch(file.stem.lower())):
            variants.setdefault((match[1], match[3]), {}).setdefault(SPLIT_WORDS[match[2]], []).append(file)
    if path.is_dir() and len(variants) > 1:
        example = next(iter(next(iter(variants.values())).values()))[0]
        raise PoemError(f"the folder holds {len(variants)} variants of a data set; name a file, such as {example}")
    if path.is_dir():
        return _source(folder, variants.popitem()[1], None) if variants else None
    if not (match := NAME.fullmatch(path.stem.lower())):
        return _source(folder, {"all": [path]}, None)
    return _source(folder, variants[match[1], match[3]], SPLIT_WORDS[match[2]])


def _source(folder: Path, files: dict[str, list[Path]], named_split: str | None) -> Source:
    every_file = [file for shards in files.values() for file in shards]

    def read(split: str, wanted: Preprocessing) -> Scans:
        def joined(*keys: str) -> np.ndarray | None:
            shards = [_array(file, keys) for file in files[split]]
            return None if any(shard is None for shard in shards) else np.concatenate(shards)  # type: ignore[arg-type]

        points, labels, parts = joined("data"), joined("label"), joined("pid", "seg")
        if points is None or labels is None:
            raise PoemError(f"{files[split][0].name} lacks the array 'data' or 'label'")
        normals = joined("normal") if "normals" in wanted.channels else None
        if normals is not None:
            points = np.concatenate([points[..., :3], normals], -1)
        points = pick_channels(points, () if normals is None else ("normals",), wanted.channels)
        name = folder.resolve().name
        description = describe(name, _class_names(folder, every_file), "y") if parts is None else shapenet.DESCRIPTION
        return uniform(points, labels.ravel(), parts, description)

    return Source(tuple(files), read, named_split)


def _array(file: Path, keys: tuple[str, ...]) -> np.ndarray | None:
    import h5py

    if not h5py.is_hdf5(file):
        raise PoemError(f"{file.name} is {'not an HDF5 file' if file.stat().st_size else 'empty'}")
    with h5py.File(file, "r") as arrays:
        stored = next((arrays[key] for key in keys if isinstance(arrays.get(key), h5py.Dataset)), None)
        if stored is None:
            return None
        check_size(*(*stored.shape, 1, 1)[:2])
        if stored.size and not stored.id.get_storage_size() and not stored.is_virtual:
            raise PoemError(f"{file.name} is truncated: {stored.name} claims the shape {stored.shape} but is empty")
        return stored[()]


def _class_names(folder: Path, files: list[Path]) -> list[str]:
    if (listed := folder / "shape_names.txt").exists():
        return [name for line in listed.read_text("utf-8-sig").splitlines() if (name := line.strip())]
    if "objectdataset" in files[0].name:
        return SCAN_OBJECTS.split()
    labels = [np.ravel(found) for file in files if (found := _array(file, ("label",))) is not None]
    names = numbered(np.concatenate(labels))
    for file, numbers in zip(files, labels, strict=False):
        if (listed := file.with_name(f"{file.stem}_id2name.json")).exists():
            for number, name in zip(numbers, json.loads(listed.read_bytes()), strict=True):
                names[int(number)] = str(name)
    return names
