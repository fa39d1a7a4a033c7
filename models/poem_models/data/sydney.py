"""Sydney Urban Objects: objects/CLASS.INSTANCE.SCAN.bin, with folds 0 to 2 for training and fold 3 for testing."""

from pathlib import Path

from poem_models.data.files import Item, from_files, read_plain
from poem_models.data.source import Source, describe
from poem_runtime.errors import PoemError

FOLDS = {"train": (0, 1, 2), "test": (3,)}


def find(path: Path) -> Source | None:
    if not ((path / "objects").is_dir() and (path / "folds").is_dir()):
        return None
    listed = {
        split: [name for fold in folds for name in (path / "folds" / f"fold{fold}.txt").read_text("utf-8-sig").split()]
        for split, folds in FOLDS.items()
    }
    classes = sorted({name.split(".")[0] for names in listed.values() for name in names})

    def item(name: str) -> Item:
        binary = path / "objects" / name
        for file in (binary, binary.with_suffix(".csv")):
            if file.exists():
                return classes.index(name.split(".")[0]), (file,)
        raise PoemError(f"{binary} is listed in a fold, but is missing")

    items = {split: [item(name) for name in names] for split, names in listed.items()}
    return from_files(path, items, describe("sydney", classes), read_plain)
