"""`poem run` as a function: a model's predictions for cloud files, folders of them, and recordings."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from poem_runtime.clouds import Cloud, read_cloud
from poem_runtime.clouds.formats import FORMATS, folder_contents, is_recording
from poem_runtime.errors import PoemError
from poem_runtime.execution.model import Model
from poem_runtime.outputs import Outputs
from poem_runtime.results import Failure, Labelled, Note, Result, Source

NAMES_LISTED = 8
FileName = str | os.PathLike[str]


def label_files(
    model: Model,
    paths: FileName | Iterable[FileName],
    *,
    out: FileName | None = None,
    category: int | str | None = None,
    up: str | None = None,
    columns: int | str | None = None,
    topic: str | None = None,
) -> Iterator[Result]:
    """A `Labelled` or a `Failure` for each file and each frame, one at a time, with `Note`s among them.

    `out` is as `poem run -o`. It is checked before anything runs, and a file for all the results is written after
    the last of them.
    """
    files, remarks = _gather([paths] if isinstance(paths, str | os.PathLike) else paths)
    outputs = Outputs(None if out is None else Path(out), files)
    predict = partial(model.predict, category=category, up=up)
    names = model.description.labels if model.description else ()

    def label(source: Source, read: Callable[[], Cloud]) -> Result:
        try:
            cloud = read()
            try:
                result = Labelled(source, cloud, predict(cloud), names)
            except (PoemError, MemoryError) as error:
                raise PoemError(f"{source}: {error}") from error
            outputs.write_cloud(result)
            return result
        except PoemError as error:
            return Failure(source, str(error))

    def results() -> Iterator[Result]:
        yield from remarks
        for file in files:
            if is_recording(Path(file)):
                yield from _label_frames(file, topic, label)
            else:
                yield label(Source(file), partial(read_cloud, file, columns))

    return outputs.collecting(results())


def _gather(paths: Iterable[FileName]) -> tuple[list[str], list[Result]]:
    """The files and recordings to read, and what there is to say about the folders."""
    files: list[str] = []
    remarks: list[Result] = []
    for name in (os.fspath(path) for path in paths):
        if not Path(name).is_dir() or is_recording(Path(name)):
            files.append(name)
            continue
        is_known = {path: path.suffix.lower() in FORMATS or is_recording(path) for path in folder_contents(Path(name))}
        files += [str(path) for path in is_known if is_known[path]]
        if unknown := [path.relative_to(name) for path in is_known if not is_known[path]]:
            remarks.append(Note(f"{name}: passed over, as of no known format: {_listing(unknown)}"))
        if not any(is_known.values()):
            remarks.append(Failure(Source(name), f"{name}: the folder holds no cloud files"))
    return files, remarks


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
