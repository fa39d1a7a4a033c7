"""Scans with a class for each point: classified files, SemanticKITTI, and S3DIS as rooms or as blocks."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from poem_models.data import scene_classes
from poem_models.data.source import SPLIT_WORDS
from poem_runtime.clouds import Cloud, cloud_files, read_blocks, read_cloud
from poem_runtime.clouds.cloud import CLASS_FIELDS, is_whole, joined
from poem_runtime.clouds.failures import explained
from poem_runtime.errors import PoemError
from poem_runtime.format.description import LARGEST_CODE

CLASSIFIED_SUFFIXES = (".las", ".laz", ".ply", ".pcd")
AREA = re.compile(r"area[_ ]?\d+", re.IGNORECASE)
LAST_PART = re.compile(r"[-_. ]+[^-_. ]*$")


@dataclass(frozen=True)
class LabelledScan:
    name: str  # for messages
    files: tuple[Path, ...]
    place: str  # scans of one place may show the same things, so a split must not part them
    split: str | None  # where the folders or the benchmark state one
    reader: Callable[[], Iterator[Cloud]]

    def blocks(self) -> Iterator[Cloud]:
        """The points in the file's order, with `classes` as int32 codes, where -1 stands for none."""
        for block in self.reader():
            if block.classes is None:
                raise PoemError(
                    f"{self.name} has no class for each point; name the field {' or '.join(CLASS_FIELDS[:4])}"
                )
            codes = np.nan_to_num(block.classes, nan=-1) if block.classes.dtype.kind == "f" else block.classes
            if float(codes.max(initial=0)) > LARGEST_CODE or not is_whole(codes):
                raise PoemError(f"{self.name}: class codes must be whole numbers up to {LARGEST_CODE:,}")
            yield replace(block, classes=np.maximum(codes.astype(np.int32), -1))

    def read(self) -> Cloud:
        return joined(list(self.blocks()))


@dataclass(frozen=True)
class Survey:
    """`names`, `merged` and `ignored` are what the layout's benchmark defines. Plain files define nothing."""

    layout: str  # "files", "semantickitti", "s3dis" or "s3dis-blocks"
    scans: tuple[LabelledScan, ...]
    names: Mapping[int, str] = field(default_factory=dict)
    merged: Mapping[int, int] = field(default_factory=dict)
    ignored: tuple[int, ...] = ()

    def chosen(self, split: str | None) -> tuple[str, list[LabelledScan]]:
        """A split's name and its scans: by default the test split's, or all where there are no splits."""
        splits = sorted({scan.split for scan in self.scans if scan.split})
        if not splits and split is None:
            return "all", list(self.scans)
        if (split := split or "test") not in splits:
            found = f"only {', '.join(splits)}" if splits else "as it is not divided; give --data the scans to use"
            raise PoemError(f"the data set has no {split} split, {found}")
        return split, [scan for scan in self.scans if scan.split == split]


def find_survey(path: Path, columns: int | str | None = None) -> Survey | None:
    """The scans at or below a path. Whether plain files do hold classes shows only when they are read."""
    if blocks := _s3dis_blocks(path):
        return blocks
    files = cloud_files(path) if path.is_dir() else [path]
    return _s3dis_rooms(files) or _sweeps(path, files, columns) or _classified(path, files)


def _classified(root: Path, files: list[Path]) -> Survey | None:
    files = [file for file in files if file.suffix.lower() in CLASSIFIED_SUFFIXES]
    return Survey("files", _by_folders(root, {file: partial(read_blocks, file) for file in files})) if files else None


def _by_folders(root: Path, readers: Mapping[Path, Callable[[], Iterator[Cloud]]]) -> tuple[LabelledScan, ...]:
    """A place is a file's name less its last part, as in SEQUENCE_FRAME, unless that leaves a split with only one."""
    splits = {}
    for file in readers:
        folders = file.relative_to(root).parts[:-1]
        splits[file] = next((SPLIT_WORDS[name.lower()] for name in folders if name.lower() in SPLIT_WORDS), None)
    if any(splits.values()) and (stray := next((file for file in splits if not splits[file]), None)):
        raise PoemError(f"{stray} is in no train, val or test folder, though other scans are")
    places = {file: str(file.parent / LAST_PART.sub("", file.stem)) for file in readers}
    for split in set(splits.values()):
        members = [file for file in splits if splits[file] == split]
        if len({places[file] for file in members}) == 1:
            places |= {file: str(file.with_suffix("")) for file in members}
    return tuple(LabelledScan(str(file), (file,), places[file], splits[file], read) for file, read in readers.items())


def _sweeps(root: Path, files: list[Path], columns: int | str | None) -> Survey | None:
    """Each .bin file has a .label file beside it or, as in SemanticKITTI and RELLIS-3D, in a folder beside its own."""
    sweeps = [file for file in files if file.suffix.lower() == ".bin"]
    labels = {file: found for file in sweeps if (found := _labels_of(file))}
    # A whole sequence may have none, as the benchmark's test sequences do.
    labelled_folders = {file.parent for file in labels}
    if lacking := next((file for file in sweeps if file not in labels and file.parent in labelled_folders), None):
        raise PoemError(f"{lacking} has no .label file, though the sweeps beside it do")
    if not labels:
        return None
    scans = _by_folders(root, {file: partial(_read_sweep, file, labels[file], columns) for file in labels})
    scans = tuple(replace(scan, files=(*scan.files, labels[scan.files[0]])) for scan in scans)
    sequences = [file.absolute().parent.parent for file in labels]
    if len(labelled_folders) > 1:
        scans = tuple(replace(scan, place=str(scan.files[0].parent)) for scan in scans)
    if any(sequence.parent.name != "sequences" for sequence in sequences):
        return Survey("files", scans)
    if not scans[0].split and len({sequence.name == scene_classes.KITTI_SCORED_SEQUENCE for sequence in sequences}) > 1:
        splits = ["test" if sequence.name == scene_classes.KITTI_SCORED_SEQUENCE else "train" for sequence in sequences]
        scans = tuple(replace(scan, split=split) for scan, split in zip(scans, splits, strict=True))
    return Survey(
        "semantickitti", scans, scene_classes.KITTI_NAMES, scene_classes.KITTI_MERGED, scene_classes.KITTI_IGNORED
    )


def _labels_of(sweep: Path) -> Path | None:
    name, folder = f"{sweep.stem}.label", sweep.absolute().parent
    folders = (folder, folder.parent / "labels", folder.parent / "os1_cloud_node_semantickitti_label_id")
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _read_sweep(sweep: Path, labels: Path, columns: int | str | None) -> Iterator[Cloud]:
    size = labels.stat().st_size
    # The labels' number settles how many values a point has.
    width, spare = divmod(sweep.stat().st_size, size or 1)
    cloud = read_cloud(sweep, columns or (width if not spare and width in (3, 4, 5) else None))
    if size != 4 * cloud.rows:
        raise PoemError(f"{labels} has {size / 4:,.10g} labels, but {sweep.name} has {cloud.rows:,} points")
    with explained(labels, "label", "clouds"):
        codes = np.fromfile(labels, "<u4") & LARGEST_CODE
    yield replace(cloud, classes=codes if cloud.kept is None else codes[cloud.kept])


def _s3dis_rooms(files: list[Path]) -> Survey | None:
    rooms: dict[Path, list[Path]] = {}
    for file in files:
        if file.parent.name.lower() == "annotations" and file.suffix.lower() == ".txt":
            rooms.setdefault(file.absolute().parent.parent, []).append(file)
    scans = [
        LabelledScan(str(room), tuple(objects), room.parent.name, None, partial(_read_room, objects))
        for room, objects in rooms.items()
    ]
    return _s3dis("s3dis", scans)


def _read_room(objects: list[Path]) -> Iterator[Cloud]:
    for file in objects:
        # The published rooms also have stairs, which the benchmark counts as clutter.
        name = LAST_PART.sub("", file.stem).lower()
        code = scene_classes.S3DIS.index(name if name in scene_classes.S3DIS else "clutter")
        cloud = read_cloud(file, "x,y,z,r,g,b")
        yield replace(cloud, classes=np.full(len(cloud), code), up="z")


def _s3dis_blocks(path: Path) -> Survey | None:
    """PointNet's release: all_files.txt lists the HDF5 files, and room_filelist.txt the room of each block in them."""
    if not ((path / "room_filelist.txt").is_file() and (path / "all_files.txt").is_file()):
        return None
    import h5py

    rooms = (path / "room_filelist.txt").read_text("utf-8-sig").split()
    blocks = []
    for line in filter(str.strip, (path / "all_files.txt").read_text("utf-8-sig").splitlines()):
        file = path / line.strip().replace("\\", "/").rpartition("/")[2]
        with explained(file, "HDF5", "torch"), h5py.File(file, "r") as arrays:
            shape = arrays["data"].shape
            if len(shape) != 3 or shape[2] < 6 or arrays["label"].shape != shape[:2]:
                raise PoemError(f"expected blocks of (points, 9) with a label for each point, found {shape}")
        blocks += [(file, position) for position in range(shape[0])]
    if len(rooms) != len(blocks):
        raise PoemError(f"room_filelist.txt names {len(rooms):,} blocks, but the files hold {len(blocks):,}")
    scans = []
    for (file, position), room in zip(blocks, rooms, strict=True):
        area = found[0] if (found := AREA.match(room)) else room
        scans.append(
            LabelledScan(f"{file} block {position}", (file,), area, None, partial(_read_block, file, position))
        )
    return _s3dis("s3dis-blocks", scans)


def _read_block(file: Path, position: int) -> Iterator[Cloud]:
    import h5py

    with explained(file, "HDF5", "torch"), h5py.File(file, "r") as arrays:
        values, codes = arrays["data"][position], arrays["label"][position]
    colors = np.rint(values[:, 3:6].clip(0, 1) * 255).astype(np.uint8)
    yield Cloud(values[:, :3].astype(np.float64), colors=colors, up="z", classes=codes)


def _s3dis(layout: str, scans: list[LabelledScan]) -> Survey | None:
    scored = [scan.place.lower() == scene_classes.S3DIS_SCORED_AREA for scan in scans]
    if len(set(scored)) > 1:
        scans = [replace(scan, split="test" if held else "train") for scan, held in zip(scans, scored, strict=True)]
    return Survey(layout, tuple(scans), dict(enumerate(scene_classes.S3DIS))) if scans else None
