"""Which files are clouds or recordings, and how to convert those that are not."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from poem_runtime.errors import PoemError


class Format(NamedTuple):
    module: str
    function: str
    extra: str = "clouds"  # the one that installs its library, if it has one
    takes_columns: bool = False


TEXT_SUFFIXES = (".xyz", ".xyzrgb", ".xyzn", ".asc", ".pts", ".csv", ".tsv", ".txt")
FORMATS = {
    ".ply": Format("ply", "read_ply"),
    ".pcd": Format("pcd", "read_pcd"),
    ".las": Format("las", "read_las"),
    ".laz": Format("las", "read_las"),
    ".e57": Format("e57", "read_e57", "e57"),
    ".ptx": Format("ptx", "read_ptx"),
    ".off": Format("meshes", "read_off"),
    ".obj": Format("meshes", "read_obj"),
    ".stl": Format("meshes", "read_stl"),
    ".glb": Format("gltf", "read_gltf"),
    ".gltf": Format("gltf", "read_gltf"),
    **dict.fromkeys(TEXT_SUFFIXES, Format("text", "read_text", takes_columns=True)),
    ".npy": Format("arrays", "read_npy", takes_columns=True),
    ".npz": Format("arrays", "read_npz", takes_columns=True),
    ".bin": Format("raw", "read_bin", takes_columns=True),
}

# How files begin, what they then are, and the suffixes that they may have.
SIGNATURES = (
    ((b"ply\n", b"ply\r"), "a PLY file", (".ply",)),
    ((b"# .PCD",), "a PCD file", (".pcd",)),
    ((b"LASF",), "a LAS or LAZ file", (".las", ".laz")),
    ((b"ASTM-E57",), "an E57 file", (".e57",)),
    ((b"glTF\x02",), "a GLB file", (".glb", ".gltf")),
    ((b"\x93NUMPY",), "an NPY file", (".npy",)),
    ((b"OFF\n", b"OFF\r", b"COFF\n", b"COFF\r"), "an OFF file", (".off",)),
    ((b"PK\x03\x04",), "a zip archive", (".npz",)),
    ((b"\x1f\x8b\x08\x00", b"\x1f\x8b\x08\x08"), "a gzip archive", ()),
    ((b"\x89HDF",), "an HDF5 file", ()),
    ((b"#ROSBAG",), "a ROS 1 bag", (".bag", ".active")),
    ((b"\x89MCAP",), "an MCAP recording", (".mcap",)),
    ((b"version https://git-lfs",), "a Git LFS pointer", ()),
)

CONVERSIONS = {
    ".pcap .osf .lvx .lvx2": "replay it with the sensor's driver and record a ROS bag, or export PCD or LAS files",
    ".rcp .rcs .fls .fws .lsproj .lgs .lgsx .zfs .rxp .rdbx": "export it as E57 or LAS from the scanner's software",
    ".fbx .dae .usd .usdz .3ds .3mf .blend": "export it as GLB or PLY, for example from Blender",
    ".step .stp .iges .igs .ifc": "export it as STL or OBJ, for example from FreeCAD",
    ".vtk .vtp .vtu": "save it as PLY or CSV from ParaView",
    ".drc": "convert it with: draco_decoder -i FILE.drc -o FILE.ply",
    ".png .exr .tif .tiff": "turn a depth image into points with the camera's intrinsics, and save them as .npy",
    ".h5 .hdf5": "give a data set to --data, or save one cloud with numpy.save",
    ".pt .pth .pkl .mat": "load it in Python and save the points with numpy.save",
    ".zip .gz .bz2 .xz .7z .tar .tgz": "unpack it first",
}
NOTES = re.compile(
    r"(readme.*|licen[cs]es?|copying|citation|notice)\.(txt|md|rst|cff)|readme|licen[cs]e|thumbs\.db", re.I
)
RECORDING_NAME = re.compile(r".*\.(bag(\.active)?|(mcap|db3)(\.zstd)?)", re.IGNORECASE)


def unknown_format(suffix: str) -> PoemError:
    usual = f"convert it to PLY or LAS with CloudCompare or `pdal translate`. Known: {' '.join(FORMATS)}"
    advice = next((advice for suffixes, advice in CONVERSIONS.items() if suffix in suffixes.split()), usual)
    return PoemError(f"unknown kind of cloud file; {advice}")


def check_signature(path: Path) -> None:
    """Refuse a file that begins as another format than its suffix says."""
    with path.open("rb") as file:
        start = file.read(32)
    if not start:
        raise PoemError("the file is empty")
    for signatures, kind, suffixes in SIGNATURES:
        if start.startswith(signatures) and path.suffix.lower() not in suffixes:
            raise PoemError(f"this is {kind}, though its name ends in {path.suffix.lower()}")


def is_recording(path: Path) -> bool:
    """A bag or MCAP file, or the folder of a ROS 2 bag."""
    if not path.is_dir():
        return bool(RECORDING_NAME.fullmatch(path.name))
    # The recorder numbers the files after their folder, and writes metadata.yaml only when it stops.
    files = [name for name in os.listdir(path) if RECORDING_NAME.fullmatch(name)]
    first = f"{path.resolve().name}_0"
    has_first = any(name.startswith((f"{first}.mcap", f"{first}.db3")) for name in files)
    return has_first or bool(files and (path / "metadata.yaml").is_file())


def folder_contents(folder: Path) -> list[Path]:
    """The files and ROS 2 bags in a folder and below it, in order, without hidden files and the notes beside data."""
    found = []
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        if any(map(RECORDING_NAME.fullmatch, names)) and is_recording(Path(parent)):
            found.append(Path(parent))
            folders.clear()
            continue
        visible = (name for name in folders if name[0] != "." and name != "__MACOSX")
        folders[:] = [name for name in visible if os.path.realpath(Path(parent, name)) not in seen]
        buffers = {f"{name[:-5]}.bin" for name in names if name.lower().endswith(".gltf")}
        found += [Path(parent, n) for n in names if n[0] != "." and not NOTES.fullmatch(n) and n not in buffers]
    return sorted(found)


def cloud_files(folder: Path) -> list[Path]:
    """The clouds among a folder's contents."""
    return [path for path in folder_contents(folder) if path.suffix.lower() in FORMATS]
