"""An artifact's code, loaded into this process and called through its C API."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_float, c_int32, c_size_t, c_void_p
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from poem_runtime.artifact import Artifact
from poem_runtime.errors import PoemError
from poem_runtime.execution import cpu, structures
from poem_runtime.execution.library import close_library, open_library
from poem_runtime.format.description import UP_AXES, require_choice

Reals = NDArray[np.float32]
FLOAT32, FLOAT64, INT32 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int32)
BAD_COUNT = 2
MAX_SCAN_POINTS = 2**31 - 1
Observer = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_void_p, c_int32, c_int32, POINTER(c_int32))


class Observation(NamedTuple):
    """Some rows of one kernel's packed signs."""

    kernel: int
    rows: NDArray[np.int32]
    bits: bytes


class SelfTestResult(NamedTuple):
    passed: bool
    difference: float
    schedule: str


class Engine(Protocol):
    """Where a `Model`'s kernels run. Shapes and categories are already checked."""

    threads: int
    emulated: bool

    def run(self, clouds: NDArray[Any], categories: Sequence[int], output: Reals) -> None: ...

    def observe(self, cloud: NDArray[Any], category: int, output: Reals) -> list[Observation]: ...

    def self_test(self) -> SelfTestResult: ...


def as_float32(array: NDArray[Any]) -> Reals:
    """Dense and aligned, with no copy if it already is. What overflows becomes infinite, which the shim refuses."""
    if array.dtype == FLOAT32 and (flags := array.flags).c_contiguous and flags.aligned:
        return array
    with np.errstate(over="ignore"):
        return np.array(array, FLOAT32, order="C")


class _Context:
    """An open context of the C API, with views of what its predictions leave behind."""

    def __init__(self, handle: c_void_p, capacity: int) -> None:
        self.handle, self.capacity = handle, capacity
        self.cloud, self.label = structures.Cloud(), c_int32()
        self.cloud_address, self.label_address = ctypes.addressof(self.cloud), ctypes.addressof(self.label)

    def watch(self, result: structures.Result, shape: tuple[int, int]) -> None:
        self.result = result
        self.inputs = np.asarray((c_float * shape[1] * shape[0]).from_address(result.inputs))


class InProcess:
    """Each call borrows an idle context or opens another, so Python threads never share a workspace or wait."""

    emulated = False

    def __init__(self, artifact: Artifact, threads: int) -> None:
        if problem := cpu.problem(artifact.manifest):
            raise PoemError(problem)
        self.threads = threads
        self._artifact = artifact
        library = open_library(artifact.image)

        def function(name: str, result: Any, *arguments: Any) -> Any:
            return ctypes.CFUNCTYPE(result, *arguments)((f"{artifact.manifest.prefix}_{name}", library))

        self._open = function("open", c_int32, POINTER(c_void_p), c_int32, c_int32, c_void_p, c_size_t)
        self._close = function("close", None, c_void_p)
        self._run = function("run", c_int32, c_void_p, c_void_p, c_int32, c_int32, c_void_p)
        self._error = function("error", c_char_p, c_int32)
        self._observe = function("observe", None, c_void_p, Observer, c_void_p)
        self._self_test = function("self_test", c_int32, c_void_p, POINTER(c_float))
        self._schedule = function("schedule", c_char_p, c_void_p)
        manifest = artifact.manifest
        if manifest.has_pipeline:
            self._predict = function("predict", c_int32, c_void_p, c_void_p, c_int32, c_void_p, c_void_p)
            self._last_result = function("last_result", POINTER(structures.Result), c_void_p)
        self._input_shape = manifest.usual_points, manifest.input_channels
        rows, channels = manifest.output_rows, manifest.output_channels
        self._logits_shape = (rows * channels,) if rows else (manifest.usual_points, channels)
        # `pop` and `append` are atomic, so there is no lock to outlive a fork.
        self._idle: list[_Context] = []
        # Not at exit, when a daemon thread may still be inside the library.
        weakref.finalize(self, _release, library, self._close, self._idle).atexit = False
        self._idle.append(self._borrow(artifact.manifest.usual_points))

    def __reduce__(self) -> tuple[Any, ...]:
        return InProcess, (self._artifact, self.threads)

    def run(self, clouds: NDArray[Any], categories: Sequence[int], output: Reals) -> None:
        borrowed = self._borrow(clouds.shape[1])
        try:
            destination, step = _address(output), output.strides[0]
            for index, category in enumerate(categories):
                cloud = as_float32(clouds[index])
                status = self._run(borrowed.handle, _address(cloud), len(cloud), category, destination + index * step)
                if status:
                    self._fail(status, f"cloud {index}: " if len(clouds) > 1 else "")
        finally:
            self._idle.append(borrowed)

    def predict(
        self, table: NDArray[Any], category: int, up: str | None, organised: bool, raw: bool
    ) -> tuple[Reals, Reals, Any, int, float, bool]:
        """The artifact's own pipeline, as `Predictor.compiled`. Rows of floats are read in place."""
        table, count = _readable(table, up), len(table)
        stride, step = table.strides
        logits = np.empty(self._logits_shape, FLOAT32)
        labels = np.empty(count, INT32) if logits.ndim == 2 else None
        borrowed = self._borrow(1)
        try:
            cloud, destination = borrowed.cloud, borrowed.label_address if labels is None else _address(labels)
            cloud.points, cloud.count, cloud.doubles, cloud.stride = _address(table), count, step == 8, stride
            cloud.up, cloud.raw_channels, cloud.organised = up and up.encode(), raw, organised
            if status := self._predict(
                borrowed.handle, borrowed.cloud_address, category, destination, _address(logits)
            ):
                if status == BAD_COUNT:
                    raise PoemError(f"all {count:,} points are missing returns")
                self._fail(status)
            result, answer = borrowed.result, borrowed.label.value if labels is None else labels
            return logits, borrowed.inputs.copy(), answer, result.dropped, result.confidence, result.unknown > 0
        finally:
            self._idle.append(borrowed)

    def cover(self, table: NDArray[Any], up: str | None, objects: bool) -> tuple[Any, ...]:
        """A scene model's own pipeline, on a table or on records. Gives the fields of `scenes.Covered`."""
        from poem_runtime.execution.objects import BOX
        from poem_runtime.preparation.rules import FIELD_TYPES
        from poem_runtime.preparation.scenes import NothingUsable, TooWide

        table, count, width = _readable(table, up), len(table), self._input_shape[1]
        cloud = structures.Cloud(_address(table), count, table.dtype == FLOAT64, table.strides[0], up and up.encode())
        cloud.raw_channels, cloud.find_objects = True, objects
        if table.dtype.fields:
            stored = [(offset, FIELD_TYPES.index(kind.name) + 1) for kind, offset, *_ in table.dtype.fields.values()]
            fields = (structures.Field * width)(*(structures.Field(*field) for field in stored[:width]))
            cloud.fields = ctypes.addressof(fields)
        labels = np.empty(count, INT32)
        borrowed = self._borrow(count, spare=count // 4)  # scans differ in size, and a new workspace is slow at first
        try:
            status = self._predict(borrowed.handle, ctypes.addressof(cloud), 0, _address(labels), None)
            result = borrowed.result
            if status == BAD_COUNT:
                raise TooWide("the scan is too wide") if result.dropped < count else NothingUsable()
            if status:
                self._fail(status)
            if not objects:
                return labels, result.dropped, result.confidence
            boxes = np.frombuffer(ctypes.string_at(result.objects, result.object_count * BOX.itemsize), BOX)
            members = np.frombuffer(ctypes.string_at(result.members, labels.nbytes), INT32)
            return labels, result.dropped, result.confidence, boxes, members
        finally:
            self._idle.append(borrowed)

    def observe(self, cloud: NDArray[Any], category: int, output: Reals) -> list[Observation]:
        kernels = self._artifact.manifest.kernels
        seen = []

        def record(_: object, kernel: int, data: int, first: int, count: int, slots: Any) -> None:
            if tap := kernels[kernel].tap:
                rows = np.array(slots[:count] if slots else range(first, first + count), np.int32)
                seen.append(Observation(kernel, rows, ctypes.string_at(data, count * tap.row_bytes)))

        observer, points = Observer(record), as_float32(cloud)
        with self._private_context(len(points), threads=1) as context:
            self._observe(context, observer, None)
            if status := self._run(context, _address(points), len(points), category, _address(output)):
                self._fail(status)
        return seen

    def self_test(self) -> SelfTestResult:
        difference = c_float()
        with self._private_context(1, self.threads) as context:
            status = self._self_test(context, difference)
            return SelfTestResult(status == 0, difference.value, self._schedule(context).decode())

    def _borrow(self, points: int, spare: int = 0) -> _Context:
        try:
            idle = self._idle.pop()
        except IndexError:
            pass
        else:
            if idle.capacity >= points:
                return idle
            self._close(idle.handle)
        points = max(points, min(points + spare, self._artifact.manifest.max_points))
        context = _Context(self._new_context(points, self.threads), points)
        if self._artifact.manifest.has_pipeline:
            context.watch(self._last_result(context.handle).contents, self._input_shape)
        return context

    def _new_context(self, points: int, threads: int) -> c_void_p:
        context = c_void_p()
        if status := self._open(context, points, threads, None, 0):
            self._fail(status)
        return context

    @contextmanager
    def _private_context(self, points: int, threads: int) -> Iterator[c_void_p]:
        context = self._new_context(points, threads)
        try:
            yield context
        finally:
            self._close(context)

    def _fail(self, status: int, where: str = "") -> None:
        raise PoemError(where + self._error(status).decode())


def _readable(table: NDArray[Any], up: str | None) -> NDArray[Any]:
    """Records, or rows of floats that `predict` can read in place."""
    if up is not None:
        require_choice("up axis", up, UP_AXES)
    if len(table) > MAX_SCAN_POINTS:
        raise PoemError(f"a scan has at most {MAX_SCAN_POINTS:,} points, not {len(table):,}")
    dtype, strides = table.dtype, table.strides
    if dtype.names or (dtype in (FLOAT32, FLOAT64) and strides[1] == dtype.itemsize and strides[0] > 0):
        return table
    return np.array(table, FLOAT32 if dtype == FLOAT32 else FLOAT64, order="C")


def _address(array: NDArray[Any]) -> int:
    """The buffer protocol costs a third of `array.ctypes`, but needs a dense and writable array."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except TypeError:
        return array.ctypes.data


def _release(library: ctypes.CDLL, close: Any, contexts: list[_Context]) -> None:
    for context in contexts:
        close(context.handle)
    close_library(library)
