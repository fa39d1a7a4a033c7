"""Labelling many files into a folder, carrying on where an earlier run stopped."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from poem_runtime import writing
from poem_runtime.errors import PoemError
from poem_runtime.execution.model import Model
from poem_runtime.progress import shown
from poem_runtime.results import Failure, Note, Result, Source, Summary, Written
from poem_runtime.survey import workers as pools
from poem_runtime.survey.journal import Journal, state_of
from poem_runtime.survey.neighbours import Rim, Rims, Surroundings, surroundings_of
from poem_runtime.survey.scans import label_scan

# The rims that one batch of files borrows are on disk together, and workers wait for the last file of a batch.
FILES_A_WORKER = 16
RIMS = ".poem-rims-"
ABANDONED_SECONDS = 24 * 3600


@dataclass(frozen=True)
class _Job:
    """Paths are absolute, as a worker's folder is not the caller's."""

    file: str
    target: Path
    surroundings: Surroundings
    up: str | None
    columns: int | str | None
    replaces_own: bool  # the target is a result of this survey, untouched since

    def run(self, model: Model, progress: bool = False) -> tuple[Summary, list[int] | None]:
        writing.check_codes(self.target, Path(self.file), model.predictor.coverer.scene.codes)
        self.target.parent.mkdir(parents=True, exist_ok=True)
        options = {"up": self.up, "columns": self.columns, "folder": self.target.parent, "progress": progress}
        prediction, scan = label_scan(model.predictor, self.file, self.surroundings, **options)  # type: ignore[arg-type]
        writing.write(self.target, scan, over_anything=self.replaces_own)
        return Summary.of(prediction), state_of(self.target)

    def recipe(self, model: Model) -> str:
        states = [state_of(file) for file in (self.file, *(rim.file for rim in self.surroundings.rims))]
        return hashlib.sha256(repr((model.manifest.id, states, self.up, self.columns)).encode()).hexdigest()[:32]


def label_survey(
    model: Model,
    targets: Mapping[str, Path],
    folder: Path,
    *,
    up: str | None,
    columns: int | str | None,
    workers: int | None,
    cluster: str | None,
    progress: bool,
) -> Iterator[Result]:
    """A `Written` or a `Failure` for each file, in the order that they finish. `targets` lie in `folder`."""
    journal, files = Journal(folder.absolute()), {os.path.abspath(file): file for file in targets}
    _clear_leftovers({folder, *(target.parent for target in targets.values())})
    rim_folder = folder.absolute() / f"{RIMS}{os.urandom(6).hex()}"
    jobs = []

    def written(job: _Job, summary: Summary) -> Written:
        return Written(Source(files[job.file]), summary, model.predictor.description, str(targets[files[job.file]]))

    for file, around in surroundings_of(list(files), model.predictor.coverer, up, rim_folder).items():
        target = targets[files[file]].absolute()
        job = _Job(file, target, around, up, columns, journal.wrote(target))
        if earlier := journal.summary(target, job.recipe(model)):
            yield written(job, Summary(**earlier))
        else:
            jobs.append(job)
    if len(jobs) < len(files):
        yield Note(f"{len(files) - len(jobs):,} of {len(files):,} files were already labelled")
    if not jobs:
        return
    if workers is None and cluster is None and len(jobs) > 1 and not pools.has_dask():
        yield Note("without Dask the files are labelled one at a time; the survey extra installs it")
    count = workers or (pools.usual_count(model.threads) if len(jobs) > 1 and pools.has_dask() else 1)
    try:
        with pools.started(model, min(count, len(jobs)), cluster) as pool:
            title = "survey" if progress and len(jobs) > 1 else None
            for job, recipe, result in shown(_outcomes(model, pool, jobs, progress), title, len(jobs), "files"):
                if isinstance(result, BaseException):
                    yield _failure(files[job.file], job.file, result)
                    continue
                journal.record(job.target, result[1], recipe, asdict(result[0]))
                yield written(job, result[0])
    finally:
        shutil.rmtree(rim_folder, ignore_errors=True)


def _outcomes(model: Model, pool: pools.Workers, jobs: list[_Job], progress: bool) -> Iterator[tuple]:
    # Row by row, a rim is soon done with.
    jobs = sorted(jobs, key=lambda job: job.surroundings.own[1::-1])
    rims, is_here = Rims(job.surroundings for job in jobs), isinstance(pool, pools.ThisProcess)
    while jobs:
        size = FILES_A_WORKER * pool.count
        batch, jobs = jobs[:size], jobs[size:]
        recipes = [job.recipe(model) for job in batch]
        for _ in pool.run([partial(_cut, rim) for rim in rims.to_cut(job.surroundings for job in batch)]):
            pass
        for position, result in pool.run([partial(job.run, progress=progress and is_here) for job in batch]):
            rims.release(batch[position].surroundings)
            yield batch[position], recipes[position], result


def _cut(rim: Rim, model: Model) -> None:
    rim.cut(model.predictor.coverer)


def _failure(name: str, file: str, error: BaseException) -> Failure:
    cause = str(error) if isinstance(error, PoemError) else f"{type(error).__name__}: {' '.join(str(error).split())}"
    return Failure(Source(name), f"{name}: {cause.removeprefix(f'{file}: ')}")


def _clear_leftovers(folders: set[Path]) -> None:
    """A run that was killed leaves temporary files. Newer ones may be those of a run that is still going."""
    for folder in folders:
        for path in (*folder.glob(f".{'[0-9a-f]' * 12}.partial.*"), *folder.glob(f"{RIMS}{'[0-9a-f]' * 12}")):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
