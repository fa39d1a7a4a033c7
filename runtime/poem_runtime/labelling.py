"""`poem run` as a function: a model's predictions for cloud files, folders of them, and recordings."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from poem_runtime import writing
from poem_runtime.clouds import Cloud, read_cloud
from poem_runtime.clouds.formats import FORMATS, folder_contents, is_recording
from poem_runtime.errors import PoemError
from poem_runtime.execution.answers import NO_LABEL
from poem_runtime.execution.model import Model
from poem_runtime.outputs import Outputs, kind_of
from poem_runtime.results import Failure, Labelled, Note, Result, Source
from poem_runtime.survey.neighbours import Surroundings, in_turn
from poem_runtime.survey.running import label_survey
from poem_runtime.survey.scans import label_scan

NAMES_LISTED = 8
FileName = str | os.PathLike[str]


def label_files(
    model: Model,
    paths: FileName | Iterable[FileName],
    *,
    out: FileName | None = None,
    format: str | None = None,
    category: int | str | None = None,
    up: str | None = None,
    columns: int | str | None = None,
    topic: str | None = None,
    objects: bool | Model = False,
    workers: int | None = 1,
    cluster: str | None = None,
    progress: bool = False,
) -> Iterator[Result]:
    """A `Labelled` or a `Failure` for each file and each frame, one at a time, with `Note`s among them.

    `out` is as `poem run -o`. It is checked before anything runs, and a file for all the results is written after
    the last of them. A scene model's results for a folder are a survey: each is a `Written`, finished files are passed
    over, and `workers` processes share the rest, or one for each core if that is None, or the Dask `cluster`'s.
    """
    description, place = model.predictor.description, None if out is None else Path(out)
    to_folder = place is not None and not kind_of(place)
    files, places, remarks = _gather(
        [paths] if isinstance(paths, str | os.PathLike) else paths, place if to_folder else None
    )
    outputs = Outputs(place, files, places, description.scene is not None, format)
    if objects:
        model.predictor.check_objects(objects.predictor if isinstance(objects, Model) else None)
    in_blocks = description.scene is not None and not objects and category is None
    scans = [file for file in files if in_blocks and not is_recording(Path(file))]
    if workers is not None and workers < 1:
        raise PoemError(f"workers must be 1 or more, not {workers}")
    if (cluster or workers not in (None, 1)) and not (in_blocks and to_folder):
        raise PoemError("workers share a survey: give a scene model, and a folder for the results")

    def label(source: Source, read: Callable[[], Cloud]) -> Result:
        try:
            cloud = read()
            try:
                result = Labelled(source, cloud, model.predict(cloud, category, up=up, objects=objects), description)
            except (PoemError, MemoryError) as error:
                raise PoemError(f"{source}: {error}") from error
            if outputs.target(source):
                outputs.write_cloud(result, _to_write(result, cloud, up))
            return result
        except PoemError as error:
            return Failure(source, str(error))

    def label_in_blocks(source: Source, around: Surroundings) -> Result:
        try:
            folder = None
            if target := outputs.target(source):
                writing.check_codes(target, Path(source.file), model.predictor.coverer.scene.codes)
                # The usual temporary folder may be in memory.
                folder = target.parent if target.parent.is_dir() and os.access(target.parent, os.W_OK) else None
            options: dict[str, Any] = {"up": up, "columns": columns, "folder": folder, "progress": progress}
            prediction, scan = label_scan(model.predictor, source.file, around, **options)
            outputs.write_cloud(result := Labelled(source, None, prediction, description), scan)
            return result
        except PoemError as error:
            return Failure(source, str(error))

    def results() -> Iterator[Result]:
        yield from remarks
        if scans and place and to_folder:
            targets = {file: target for file in scans if (target := outputs.target(Source(file)))}
            sharing: dict[str, Any] = {"workers": workers, "cluster": cluster, "progress": progress}
            yield from label_survey(model, targets, place, up=up, columns=columns, **sharing)
        elif scans:
            for file, around in in_turn(scans, model.predictor.coverer, up):
                yield label_in_blocks(Source(file), around)
        for file in files:
            if is_recording(Path(file)):
                yield from _label_frames(file, topic, label)
            elif not in_blocks:
                yield label(Source(file), partial(read_cloud, file, columns))

    return outputs.collecting(results())


def _to_write(result: Labelled, cloud: Cloud, up: str | None) -> writing.LabelledScan:
    """A classifier's label stands for every point."""
    prediction, description, source = result.prediction, result.description, result.source
    labels = np.full(len(cloud), prediction.index) if prediction.labels is None else prediction.labels
    return writing.LabelledScan(
        lambda: [cloud],
        len(cloud),
        cloud.per_row(labels, NO_LABEL),
        description.labels,
        description.scene.codes if description.scene else None,
        Path(source.file) if source.frame is None else None,
        up or cloud.up or description.preprocessing.scan_up,
        None if prediction.members is None else cloud.per_row(prediction.members),
        prediction.objects or (),
    )


def _gather(paths: Iterable[FileName], results: Path | None) -> tuple[list[str], dict[str, Path], list[Result]]:
    """The files and recordings to read, the place of each among them, and what there is to say about the folders.

    A folder of `results` inside one of those is not read.
    """
    files: list[str] = []
    roots: list[str] = []
    remarks: list[Result] = []
    for name in (os.fspath(path) for path in paths):
        if not Path(name).is_dir() or is_recording(Path(name)):
            files.append(name)
            roots.append(os.path.dirname(os.path.abspath(name)))
            continue
        roots.append(os.path.abspath(name))
        contents = folder_contents(Path(name))
        if results and Path(name).resolve() in results.resolve().parents:
            contents = [path for path in contents if not path.parent.resolve().is_relative_to(results.resolve())]
        is_known = {path: path.suffix.lower() in FORMATS or is_recording(path) for path in contents}
        files += [str(path) for path in is_known if is_known[path]]
        if unknown := [path.relative_to(name) for path in is_known if not is_known[path]]:
            remarks.append(Note(f"{name}: passed over, as of no known format: {_listing(unknown)}"))
        if not any(is_known.values()):
            remarks.append(Failure(Source(name), f"{name}: the folder holds no cloud files"))
    root = os.path.commonpath(roots) if roots else ""
    return files, {file: Path(os.path.relpath(file, root)) for file in files}, remarks


def _listing(files: list[Path]) -> str:
    """The first few by name, and the rest by their suffixes."""
    suffixes = Counter(file.suffix.lower() or "no suffix" for file in files[NAMES_LISTED:])
    rest = ", ".join(f"{count:,} with {suffix}" for suffix, count in suffixes.most_common())
    return ", ".join(map(str, files[:NAMES_LISTED])) + (f", and {rest}" if rest else "")


def _label_frames(
    file: str, topic: str | None, label: Callable[[Source, Callable[[], Cloud]], Result]
) -> Iterator[Result]:
    from poem_runtime.recordings import read_recording

    count, first, last, busy = 0, 0.0, 0.0, 0.0
    try:
        recording = read_recording(file, topic)
        start = time.perf_counter()
        for count, frame in enumerate(recording, 1):
            result = label(Source(file, recording.topic, frame.index, frame.time), partial(getattr, frame, "cloud"))
            # The first frame also pays for imports, so it counts only if it is alone.
            busy = time.perf_counter() - start + (busy if count > 2 else 0)
            first, last = frame.time if count == 1 else first, frame.time
            yield result
            start = time.perf_counter()
    except PoemError as error:
        yield Failure(Source(file), str(error))
        return
    if not count:
        cause = "it was cut short before the first frame of" if recording.cut_short else "it has no frames of"
        yield Failure(Source(file), f"{file}: {cause} {recording.topic}")
        return
    recorded = f", recorded at {(count - 1) / (last - first):.1f} a second" if last > first else ""
    frames = f"{count:,} frame{'s' * (count > 1)} of {recording.topic}"
    yield Note(f"{file}: {frames}{recorded}, read and labelled at {max(count - 1, 1) / busy:.1f} a second")
    if recording.cut_short:
        yield Note(f"{file}: the recording was cut short; these are the frames that it has")
