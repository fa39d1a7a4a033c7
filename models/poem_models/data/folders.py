"""A folder for each class: CLASS/FILE, ModelNet's CLASS/SPLIT/FILE, or SPLIT/CLASS/FILE."""

from pathlib import Path

from poem_models.data.files import Item, from_files, read_plain
from poem_models.data.source import SPLIT_WORDS, Source, describe
from poem_runtime.clouds import cloud_files
from poem_runtime.errors import PoemError


def find(path: Path) -> Source | None:
    found: list[tuple[str, str, Path]] = []
    for file in cloud_files(path):
        folders = list(file.relative_to(path).parts[:-1])
        split = next((name for name in folders[:2] if name.lower() in SPLIT_WORDS), None)
        if split:
            folders.remove(split)
        if folders and folders[0] != "__MACOSX":
            found.append((SPLIT_WORDS[split.lower()] if split else "all", folders[0], file))
    if not found:
        return None
    splits = {split for split, _, _ in found}
    if "all" in splits and len(splits) > 1:
        stray = next(file for split, _, file in found if split == "all")
        raise PoemError(f"{stray} is in no train, val or test folder, though other clouds are")
    classes = sorted({name for _, name, _ in found})
    numbers = {name: number for number, name in enumerate(classes)}
    items: dict[str, list[Item]] = {}
    for split, name, file in found:
        items.setdefault(split, []).append((numbers[name], (file,)))
    return from_files(path, items, describe(path.resolve().name, classes), read_plain)
