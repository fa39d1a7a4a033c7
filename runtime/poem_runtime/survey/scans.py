"""One file through a scene model, a block at a time."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from poem_runtime.clouds import Cloud, read_blocks
from poem_runtime.errors import PoemError
from poem_runtime.execution.predict import Prediction, Predictor
from poem_runtime.survey.neighbours import Surroundings
from poem_runtime.writing import LabelledScan


def label_scan(
    predictor: Predictor,
    file: str,
    surroundings: Surroundings,
    *,
    up: str | None = None,
    columns: int | str | None = None,
    folder: Path | None = None,
    progress: bool = False,
) -> tuple[Prediction, LabelledScan]:
    """The prediction has a label for each row of the file. A large scan's tiles are kept in `folder` meanwhile."""
    read, title, points = partial(read_blocks, file, columns), Path(file).name if progress else None, 0

    def counted(blocks: Iterable[Cloud]) -> Iterator[Cloud]:
        nonlocal points, up
        for block in blocks:
            points, up = points + len(block), up or block.up
            yield block

    try:
        found = predictor.predict_blocks(counted(read()), up, around=surroundings.records(), title=title, folder=folder)
    except (PoemError, MemoryError) as error:
        cause = str(error) or "there is not enough memory"
        raise PoemError(cause if cause.startswith(f"{Path(file)}: ") else f"{file}: {cause}") from error
    description, codes = predictor.description, predictor.coverer.scene.codes
    axis = up or description.preprocessing.scan_up
    return found, LabelledScan(read, points, found.labels, description.labels, codes, Path(file), axis, title=title)  # type: ignore[arg-type]
