"""Where a survey's tasks run: in this process, on Dask's workers on this machine, or on a cluster's."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any, Protocol

from poem_runtime.errors import PoemError, install_advice
from poem_runtime.execution.model import Model

LOOPBACK = "127.0.0.1"
BYTES_A_WORKER = 1 << 30

Task = Callable[[Model], Any]


class Workers(Protocol):
    @property
    def count(self) -> int:
        """How many tasks run at once."""

    def run(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        """Each task's position and its result, or the exception that ended it, as they finish."""


class ThisProcess:
    count = 1

    def __init__(self, model: Model) -> None:
        self._model = model

    def run(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        for position, task in enumerate(tasks):
            try:
                result = task(self._model)
            except Exception as error:
                result = error
            yield position, result


class OnDask:
    def __init__(self, client: Any, model: Model) -> None:
        self._client = client
        # As a task, it is made again if the workers that held it die. Scattered data would be lost with them.
        self._model = client.submit(bytes, pickle.dumps(model))

    @property
    def count(self) -> int:
        return max(sum(self._client.nthreads().values()), 1)

    def run(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        from distributed import KilledWorker

        suspects = []
        for position, result in self._results(dict(enumerate(tasks))):
            if isinstance(result, KilledWorker):
                suspects.append(position)
            else:
                yield position, result
        # Dask blames every task that was waiting on a worker when it died. Alone, only the culprit fails again.
        for suspect in suspects:
            for position, result in self._results({suspect: tasks[suspect]}):
                yield position, PoemError("it crashed its worker") if isinstance(result, KilledWorker) else result

    def _results(self, tasks: dict[int, Task]) -> Iterator[tuple[int, Any]]:
        from distributed import as_completed

        submit = self._client.submit
        positions = {submit(_perform, self._model, task, pure=False): position for position, task in tasks.items()}
        for future in as_completed(positions, loop=self._client.loop):
            try:
                result = future.result()
            except Exception as error:
                result = error
            yield positions.pop(future), result


def _perform(model: bytes, task: Task) -> Any:
    """A task's failure is its result, so that a worker does not print it as well."""
    try:
        return task(_loaded(model))
    except PoemError as error:
        return error


_loaded = lru_cache(1)(pickle.loads)


def has_dask() -> bool:
    from importlib.util import find_spec

    return find_spec("distributed") is not None


def usual_count(threads: int) -> int:
    """A worker for each core, as far as the memory goes."""
    from dask.system import CPU_COUNT
    from distributed.system import MEMORY_LIMIT

    return max(min(CPU_COUNT // threads, MEMORY_LIMIT // BYTES_A_WORKER), 1)


@contextmanager
def started(model: Model, count: int, cluster: str | None) -> Iterator[Workers]:
    """`cluster` is a scheduler's address. Without one, `count` workers start here, and listen only to this machine."""
    if cluster is None and count == 1:
        yield ThisProcess(model)
        return
    if not has_dask():
        raise PoemError(f"several workers need Dask; {install_advice('survey')}")
    from distributed import Client, LocalCluster

    with ExitStack() as stack:
        scheduler = cluster or stack.enter_context(
            LocalCluster(
                n_workers=count,
                threads_per_worker=1,
                host=LOOPBACK,
                dashboard_address=f"{LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,  # Dask would count the pages of mapped files, and pause a worker that has room
                silence_logs=logging.CRITICAL,
            )
        )
        try:
            client = stack.enter_context(Client(scheduler, set_as_default=False))
        except (OSError, ValueError) as error:
            raise PoemError(f"no Dask scheduler answers at {cluster}: {' '.join(str(error).split())[:120]}") from error
        yield OnDask(client, model)
