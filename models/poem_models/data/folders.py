"""A folder for each class: CLASS/FILE, CLASS/SPLIT/FILE, SPLIT/CLASS/FILE, or with splits listed in text files."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from poem_models.data.files import Item, from_files, read_plain
from poem_models.data.source import SPLIT_WORDS, Source, describe
from poem_runtime.clouds import cloud_files
from poem_runtime.errors import PoemError

# "train.txt" and "modelnet40_test.txt": perhaps a variant, then a split.
LIST_NAME = re.compile(rf"(?:(.*)[_-])?({'|'.join(SPLIT_WORDS)})(?:_?(?:files|list))?\.txt", re.IGNORECASE)
SCENE_FOLDERS = {"annotations": "S3DIS", "velodyne": "KITTI"}

# A cloud's split, its class, and its path below the data set's folder.
Entry = tuple[str, str, Path]


def find(path: Path, columns: int | str | None = None) -> Source | None:
    named_list = LIST_NAME.fullmatch(path.name) if path.is_file() else None
    root = path.parent if named_list else path
    files = [file.relative_to(root) for file in cloud_files(root) if file.parent != root]
    if not files:
        return None
    entries = _by_folders(root, files)
    variant, lists = _choose_lists(root, named_list) if entries[0][0] == "all" else ("", {})
    if lists:
        entries = _by_lists(lists, files)
    names = {name for _, name, _ in entries}
    classes = sorted(sorted(names), key=int) if all(name.isdecimal() for name in names) else sorted(names)
    numbers = {name: number for number, name in enumerate(classes)}
    items: dict[str, list[Item]] = {}
    for split, name, file in entries:
        items.setdefault(split, []).append((numbers[name], (root / file,)))
    # PointNet++'s resampled release of ModelNet stands along y, though the meshes stand along z.
    up = "y" if variant.startswith("modelnet") and entries[0][2].suffix == ".txt" else "z"
    description = describe(root.resolve().name, classes, up)
    source = from_files(root, items, description, partial(read_plain, columns=columns), settings=(columns,))
    return replace(source, named_split=SPLIT_WORDS[named_list[2].lower()]) if named_list and lists else source


def _by_folders(root: Path, files: list[Path]) -> list[Entry]:
    """The layout is that of the whole tree, so that a class may be called train."""
    for file in files:
        if len(file.parts) > 3 and (kind := SCENE_FOLDERS.get(file.parent.name.lower())):
            raise PoemError(f"{file.parent} is laid out as {kind}'s scenes, whose folders are not classes")
    level = _level_of_splits(files)
    entries = []
    for file in files:
        folders = list(file.parts[:-1])
        split = "all" if level is None else _split_at(file, level)
        if split is None:
            raise PoemError(f"{root / file} is in no train, val or test folder, though other clouds are")
        if level is not None:
            del folders[level]
        if not folders:
            raise PoemError(f"{root / file} is in no class's folder; expected {file.parent}/CLASS/{file.name}")
        entries.append((split, folders[0], file))
    if inner := _inner_data_set(files, level):
        raise PoemError(f"its folders hold data sets, not classes; give --data one of them, such as {root / inner}")
    return entries


def _split_at(file: Path, level: int) -> str | None:
    return SPLIT_WORDS.get(file.parts[level].lower()) if level < len(file.parts) - 1 else None


def _level_of_splits(files: list[Path]) -> int | None:
    if all(_split_at(file, 0) for file in files):
        return 0
    if all(_split_at(file, 1) for file in files):
        return 1
    # Some clouds lie outside the splits, or there are none. Alone, a folder called train is the vehicle.
    if len({_split_at(file, 0) for file in files if len(file.parts) > 2} - {None}) > 1:
        return 0
    return 1 if any(_split_at(file, 1) for file in files) else None


def _inner_data_set(files: list[Path], level: int | None) -> Path | None:
    """The folder that was meant, if what would be a class is a whole data set."""
    if level == 0:
        return None
    nested = [file for file in files if len(file.parts) > (2 if level is None else 3)]
    if len(nested) == len(files) and len({file.parts[0] for file in files}) == 1:
        return Path(files[0].parts[0])
    if level is None:
        divided = (file for file in nested if any(_split_at(file, at) for at in range(2, len(file.parts))))
        return next((Path(file.parts[0]) for file in divided), None)
    # No object is in two splits, so a folder of one name in two of them is a class.
    splits: dict[tuple[str, str], set[str]] = {}
    for file in nested:
        splits.setdefault((file.parts[0], file.parts[2]), set()).add(file.parts[1])
    return next((Path(top) for (top, _), found in splits.items() if len(found) > 1), None)


def _choose_lists(root: Path, named: re.Match[str] | None) -> tuple[str, dict[str, Path]]:
    """The variant and its list for each split. The folder's name chooses between modelnet10 and modelnet40."""
    variants: dict[str, dict[str, Path]] = {}
    for file in sorted(root.iterdir()):
        if file.name[0] != "." and (match := LIST_NAME.fullmatch(file.name)):
            variants.setdefault((match[1] or "").lower(), {})[SPLIT_WORDS[match[2].lower()]] = file
    if named:
        chosen = [(named[1] or "").lower()]
    else:
        chosen = [name for name in variants if name and root.resolve().name.lower().startswith(name)] or list(variants)
    if len(chosen) > 1:
        example = next(iter(variants[chosen[0]].values()))
        raise PoemError(f"the folder lists {len(chosen)} variants of a data set; name a list, such as {example}")
    return (chosen[0], variants[chosen[0]]) if chosen else ("", {})


def _by_lists(lists: dict[str, Path], files: list[Path]) -> list[Entry]:
    """A line names a cloud with or without its folders and suffix. A label may follow, but the folder is the class."""
    by_name: dict[str, set[Path]] = {}
    for file in files:
        for name in (file.as_posix(), file.with_suffix("").as_posix(), file.name, file.stem):
            by_name.setdefault(name, set()).add(file)
    splits: dict[Path, str] = {}
    for split, listing in lists.items():
        for line in filter(None, map(str.strip, listing.read_text("utf-8-sig").replace("\\", "/").splitlines())):
            spellings = (str(PurePosixPath(name)) for name in (line, re.sub(r"[\s,]+\d+$", "", line)))
            found = next((by_name[name] for name in spellings if name in by_name), set())
            if len(found) != 1:
                raise PoemError(
                    f"{listing.name} lists {line[:80]}, which {'fits several files' if found else 'is missing'}"
                )
            (file,) = found
            if splits.setdefault(file, split) != split:
                raise PoemError(f"{file} is listed in both the {splits[file]} and the {split} split")
    if not splits:
        raise PoemError(f"{' and '.join(listing.name for listing in lists.values())} list no clouds")
    # Where only the held-out clouds are listed, the others are for training.
    others = {} if "train" in lists else dict.fromkeys(files, "train")
    return [(split, file.parts[0], file) for file, split in sorted((others | splits).items())]
