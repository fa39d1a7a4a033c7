"""Where `poem run -o` puts its results. Nothing is replaced but an earlier result of the same kind."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from poem_runtime import kinds
from poem_runtime.clouds.formats import is_recording
from poem_runtime.clouds.ply import write_ply
from poem_runtime.errors import PoemError
from poem_runtime.files import check_outputs, replacing
from poem_runtime.results import Labelled, Result, Source, label_colors, written_as_csv, written_as_json

FOR_ALL_CLOUDS = {".json": kinds.PREDICTIONS_JSON, ".csv": kinds.PREDICTIONS_CSV}
FOR_ONE_CLOUD = {".ply": kinds.LABELLED_PLY, ".npy": kinds.PREDICTIONS_NPY}


class _NothingLabelled(Exception):
    """Leaves an earlier result in its place."""


class Outputs:
    def __init__(self, path: Path | None, files: list[str]) -> None:
        """Refuses now what could not be written after the work."""
        self._path = path
        self._suffix = suffix = "" if path is None else _kind_of(path)
        recordings = {file for file in files if is_recording(Path(file))}
        self._write = written_as_json if suffix == ".json" else partial(written_as_csv, with_frames=bool(recordings))
        if path is None:
            return
        if suffix in FOR_ONE_CLOUD and (recordings or len(files) > 1):
            held = "a recording's frames" if recordings else len(files)
            raise PoemError(f"{path} can hold one cloud, not {held}; give -o a folder")
        if suffix:
            check_outputs([(path, (FOR_ALL_CLOUDS | FOR_ONE_CLOUD)[suffix])], files)
            return
        first_results = (Source(file, frame=0 if file in recordings else None) for file in files)
        check_outputs([(path / _ply_name(source), kinds.LABELLED_PLY) for source in first_results], files)

    def write_cloud(self, result: Labelled) -> None:
        if self._path is None or self._suffix in FOR_ALL_CLOUDS:
            return
        prediction = result.prediction
        if self._suffix == ".npy":
            with replacing(self._path, kinds.PREDICTIONS_NPY) as temporary, temporary.open("wb") as file:
                np.save(file, prediction.logits if result.labels is None else result.labels)
            return
        labels = np.full(len(result.cloud), prediction.index) if prediction.labels is None else prediction.labels
        path = self._path if self._suffix else self._path / _ply_name(result.source)
        write_ply(path, result.cloud.points, label_colors(labels), labels)

    def collecting(self, results: Iterable[Result]) -> Iterator[Result]:
        """Pass the results on, and write each to the file for all of them as it comes, if there is one."""
        if self._path is None or self._suffix not in FOR_ALL_CLOUDS:
            yield from results
            return
        with (
            suppress(_NothingLabelled),
            replacing(self._path, FOR_ALL_CLOUDS[self._suffix]) as temporary,
            temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            any_labelled = False
            for result in self._write(results, file):
                any_labelled |= isinstance(result, Labelled)
                yield result
            if not any_labelled:
                raise _NothingLabelled


def _kind_of(path: Path) -> str:
    """The suffix that decides what is written, or nothing for a folder. A pipe or a device with none gets JSON."""
    suffix = "" if path.is_dir() else path.suffix.lower()
    if not suffix and path.exists() and not path.is_dir():
        if path.is_file() and not path.is_relative_to("/dev"):
            raise PoemError(f"cannot write {path}: it is a file, and a name with no suffix stands for a folder")
        return ".json"
    if suffix not in ("", *FOR_ALL_CLOUDS, *FOR_ONE_CLOUD):
        raise PoemError(f"cannot write {path}: use {', '.join(FOR_ALL_CLOUDS | FOR_ONE_CLOUD)} or a folder")
    return suffix


def _ply_name(source: Source) -> str:
    stem = Path(os.path.abspath(source.file)).stem
    return f"{stem}.ply" if source.frame is None else f"{stem}_{source.frame:06}.ply"
