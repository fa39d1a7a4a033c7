"""A scan with its labels as LAS, LAZ, PLY, .label, .npy or a picture. Each is written a block at a time."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from poem_runtime import kinds
from poem_runtime.errors import PoemError, install_advice
from poem_runtime.files import check_outputs, replacing
from poem_runtime.writing.scan import LabelledScan

__all__ = ["WRITERS", "LabelledScan", "check_codes", "check_targets", "write"]

# For each suffix: the module, its function, and the kind of file that may be replaced.
WRITERS = {
    ".las": ("las", "write_las", kinds.LABELLED_LAS),
    ".laz": ("las", "write_laz", kinds.LABELLED_LAS),
    ".ply": ("plain", "write_ply", kinds.LABELLED_PLY),
    ".npy": ("plain", "write_npy", kinds.PREDICTIONS_NPY),
    # Nothing tells a model's .label file from a data set's, so only its equal is replaced.
    ".label": ("plain", "write_label", kinds.NOTHING),
    ".png": ("picture", "write_png", kinds.PICTURE),
}


def check_targets(targets: Iterable[Path], inputs: Iterable[object]) -> None:
    """Refuses now what could not be written after the work."""
    found = [(target, WRITERS[target.suffix.lower()][2]) for target in targets]
    for target in {target.suffix.lower(): target for target, _ in found}.values():
        _module(target)
    check_outputs([(target, None if kind is kinds.NOTHING else kind) for target, kind in found], inputs)


def check_codes(target: Path, source: Path, codes: Iterable[int]) -> None:
    """Refuses, before a scan is labelled, class codes that its file could not hold."""
    if WRITERS[target.suffix.lower()][0] == "las":
        _module(target).check_codes(source, max(codes, default=0))  # type: ignore[attr-defined]


def write(target: Path, scan: LabelledScan, *, over_anything: bool = False) -> None:
    _, function, kind = WRITERS[target.suffix.lower()]
    with replacing(target, None if over_anything else kind) as temporary, temporary.open("wb") as file:
        getattr(_module(target), function)(file, scan)


def _module(target: Path) -> object:
    try:
        return import_module(f"{__name__}.{WRITERS[target.suffix.lower()][0]}")
    except ModuleNotFoundError as error:
        raise PoemError(f"{target}: writing it needs {error.name}; {install_advice('clouds')}") from error
