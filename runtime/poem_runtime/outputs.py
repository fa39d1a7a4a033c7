"""Where `poem run -o` puts its results. Nothing is replaced but an earlier result of the same kind."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from poem_runtime import kinds, writing
from poem_runtime.clouds.formats import is_recording
from poem_runtime.errors import PoemError
from poem_runtime.files import check_outputs, replacing
from poem_runtime.results import Labelled, Result, Source, written_as_csv, written_as_json

FOR_ALL_CLOUDS = {".json": kinds.PREDICTIONS_JSON, ".csv": kinds.PREDICTIONS_CSV}
# What a scene model writes to a folder, for each kind of scan. Any other becomes PLY.
SCENE_SUFFIXES = {".las": ".las", ".laz": ".laz", ".bin": ".label"}


class _NothingLabelled(Exception):
    """Leaves an earlier result in its place."""


class Outputs:
    def __init__(
        self, path: Path | None, files: list[str], places: Mapping[str, Path], is_scene: bool, suffix: str | None
    ) -> None:
        """Refuses now what could not be written after the work.

        A scene model's results keep the files' `places` in a folder. `suffix` is for the files there.
        """
        self._path, self._places, self._is_scene = path, places, is_scene
        self._suffix = "" if path is None else kind_of(path)
        self._inner_suffix = suffix and f".{suffix.lower().lstrip('.')}"
        recordings = {file for file in files if is_recording(Path(file))}
        as_csv = partial(written_as_csv, with_frames=bool(recordings))
        self._write = written_as_json if self._suffix == ".json" else as_csv
        if suffix and (path is None or self._suffix or self._inner_suffix not in writing.WRITERS):
            raise PoemError(f"a format is for the files in a folder of results: one of {', '.join(writing.WRITERS)}")
        if path is None:
            return
        if self._suffix in FOR_ALL_CLOUDS:
            check_outputs([(path, FOR_ALL_CLOUDS[self._suffix])], files)
            return
        if self._suffix and (recordings or len(files) > 1):
            held = "a recording's frames" if recordings else len(files)
            raise PoemError(f"{path} can hold one cloud, not {held}; give -o a folder")
        first_results = (Source(file, frame=0 if file in recordings else None) for file in files)
        writing.check_targets(filter(None, map(self.target, first_results)), files)

    def target(self, source: Source) -> Path | None:
        """The file for one cloud's labels, if there is one."""
        if self._path is None or self._suffix in FOR_ALL_CLOUDS:
            return None
        if self._suffix:
            return self._path
        own = self._places[source.file] if self._is_scene else Path(Path(os.path.abspath(source.file)).name)
        usual = SCENE_SUFFIXES.get(own.suffix.lower(), ".ply") if self._is_scene else ".ply"
        frame = "" if source.frame is None else f"_{source.frame:06}"
        return self._path / own.with_name(f"{own.stem}{frame}{self._inner_suffix or usual}")

    def write_cloud(self, result: Labelled, scan: writing.LabelledScan) -> None:
        if (target := self.target(result.source)) is None:
            return
        if target.suffix.lower() == ".npy" and result.labels is None:
            with replacing(target, kinds.PREDICTIONS_NPY) as temporary, temporary.open("wb") as file:
                np.save(file, result.prediction.logits)
        else:
            writing.write(target, scan)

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


def kind_of(path: Path) -> str:
    """The suffix that decides what is written, or nothing for a folder. A pipe or a device with none gets JSON."""
    suffix = "" if path.is_dir() else path.suffix.lower()
    if not suffix and path.exists() and not path.is_dir():
        if path.is_file() and not path.is_relative_to("/dev"):
            raise PoemError(f"cannot write {path}: it is a file, and a name with no suffix stands for a folder")
        return ".json"
    if suffix not in ("", *FOR_ALL_CLOUDS, *writing.WRITERS):
        raise PoemError(f"cannot write {path}: use {', '.join([*FOR_ALL_CLOUDS, *writing.WRITERS])} or a folder")
    return suffix
