"""ShapeNetPart: SYNSET/points/ID.pts with points_label/ID.seg, or SYNSET/ID.txt with normals and parts."""

import json
from itertools import accumulate
from pathlib import Path

import numpy as np

from poem_models.data.files import Item, from_files
from poem_models.data.source import Source, describe
from poem_runtime.clouds import Cloud, read_cloud
from poem_runtime.errors import PoemError

# A download may hold only some categories, but parts keep their standard numbers from 0 to 49.
PART_COUNTS = {
    "airplane": 4, "bag": 2, "cap": 2, "car": 4, "chair": 4, "earphone": 3, "guitar": 3, "knife": 2,
    "lamp": 4, "laptop": 2, "motorbike": 6, "mug": 2, "pistol": 3, "rocket": 3, "skateboard": 3, "table": 3,
}  # fmt: skip
DESCRIPTION = describe("shapenetpart", list(PART_COUNTS), "y", [0, *accumulate(PART_COUNTS.values())])


def find(path: Path) -> Source | None:
    listing = path / "synsetoffset2category.txt"
    if not listing.is_file():
        return None
    words = listing.read_text("utf-8-sig").split()
    categories = {
        synset: DESCRIPTION.category_index(name) for name, synset in zip(words[::2], words[1::2], strict=True)
    }

    def item(entry: str) -> Item:
        synset, name = entry.split("/")[-2:]
        single = path / synset / f"{name}.txt"
        pair = path / synset / "points" / f"{name}.pts", path / synset / "points_label" / f"{name}.seg"
        if not single.exists() and not all(file.exists() for file in pair):
            raise PoemError(f"{synset}/{name} is listed in a split, but its points or labels are missing")
        return categories[synset], (single,) if single.exists() else pair

    items = {}
    for split in ("train", "val", "test"):
        if (listed := path / "train_test_split" / f"shuffled_{split}_file_list.json").exists():
            entries = json.loads(listed.read_bytes())
            items[split] = [item(entry) for entry in entries if (path / entry.split("/")[-2]).is_dir()]
    if not any(items.values()):
        raise PoemError("train_test_split/ lists none of the shapes in the folder")
    return from_files(path, items, DESCRIPTION, _read_shape)


def _read_shape(item: Item) -> tuple[Cloud, np.ndarray]:
    category, files = item
    first, end = DESCRIPTION.part_offsets[category : category + 2]
    cloud = read_cloud(files[0])
    if len(files) == 2:
        try:
            parts = np.array(files[1].read_bytes().split(), np.float64) + (first - 1)
        except ValueError as error:
            raise PoemError(f"{files[1]}: a label is not a number") from error
        parts = parts[cloud.kept] if cloud.kept is not None and len(parts) == len(cloud.kept) else parts
    else:
        parts = np.empty(0) if cloud.extra is None else cloud.extra[:, -1]
    if len(parts) != len(cloud):
        raise PoemError(f"{files[-1]}: {len(parts):,} labels for {len(cloud):,} points")
    if not np.isin(parts, range(first, end)).all():
        raise PoemError(
            f"{files[-1]}: a label is not one of the {end - first} {DESCRIPTION.categories[category]} parts"
        )
    return cloud, parts
