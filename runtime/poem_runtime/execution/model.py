"""A loaded artifact."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from poem_runtime.artifact import Artifact, read
from poem_runtime.errors import PoemError
from poem_runtime.execution.engine import FLOAT32, Engine, InProcess, Reals, SelfTestResult
from poem_runtime.format.layout import PER_CLOUD, PER_POINT
from poem_runtime.format.manifest import Manifest

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from poem_runtime.execution.predict import Prediction, Predictor

    Category = int | str | Sequence[int | str] | NDArray[Any] | None
    Trace = dict[int, tuple[NDArray[np.uint8], NDArray[np.bool_]]]

MAX_THREADS = 256


def load(source: str | os.PathLike[str] | Artifact, threads: int = 1) -> Model:
    """Check an artifact and load its code. An artifact is native code, and needs the same trust as a program."""
    artifact = source if isinstance(source, Artifact) else read(source)
    return Model(artifact.manifest, InProcess(artifact, checked_threads(threads)))


def checked_threads(threads: int) -> int:
    if not isinstance(threads, int | np.integer) or not 1 <= threads <= MAX_THREADS:
        raise PoemError(f"threads must be from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)


class Model:
    """Call it for the network alone, or use `predict` for a scan. Any number of Python threads may share one."""

    def __init__(self, manifest: Manifest, engine: Engine) -> None:
        self.manifest = manifest
        self.description = manifest.description
        self.threads = engine.threads
        self.emulated = engine.emulated
        self._engine = engine
        self._plain = manifest.input_layout == PER_POINT and manifest.output_layout.is_plain
        self._per_cloud = manifest.output_layout == PER_CLOUD

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.manifest, self._engine)

    def __repr__(self) -> str:
        name = self.description.name if self.description else ""
        return f"<Model {name or self.manifest.prefix} for {self.manifest.target}, threads={self.threads}>"

    def __call__(self, points: ArrayLike, category: Category = None) -> Reals:
        """The output for (points, channels) or (batch, points, channels), using every point as it is given.

        A network from another producer's ONNX file takes and gives that graph's own shapes.
        """
        array, manifest = _numbers(points), self.manifest
        if self._plain and array.ndim == 2 and array.shape[1] == manifest.input_channels:
            output = self._run(array[None], category)
            return output[0, 0] if self._per_cloud else output[0]
        clouds, batched = manifest.input_layout.to_rows(array, manifest.input_channels)
        output = self._run(clouds, category)
        return manifest.output_layout.from_rows(output, batched)

    def run(self, clouds: ArrayLike, category: Category = None) -> Reals:
        """(batch, points, channels) to (batch, rows, channels), whatever the graph's own layout."""
        return self._run(self._as_batch(clouds), category)

    def predict(
        self,
        cloud: Any,
        category: int | str | None = None,
        *,
        up: str | None = None,
        objects: bool | Model = False,
    ) -> Prediction:
        """Classify or segment a `Cloud` or a (points, channels) array of any size, prepared as in training.

        `up` is the scan's upright axis. An array's columns after x, y and z are the model's channels, in its order.
        With `objects`, a scene model also groups its countable points; a classifier given here then names each group.
        """
        predictor = self.predictor
        # Parts are chosen within a category, whether or not the network reads it.
        needs_category = self.manifest.takes_category or bool(predictor.description.part_offsets)
        index = self._categories(category, 1, needs_category)[0] if needs_category or category is not None else 0
        if objects:
            return predictor.find_objects(cloud, up, objects.predictor if isinstance(objects, Model) else None)
        return predictor.predict(cloud, index, up)

    @cached_property
    def predictor(self) -> Predictor:
        from poem_runtime.execution.predict import Predictor  # with the readers, it would slow every load

        manifest = self.manifest
        if manifest.input_channels < 3:
            raise PoemError(f"this network takes {manifest.input_channels} numbers a point, so no x, y and z")
        own = self._engine if manifest.has_pipeline and isinstance(self._engine, InProcess) else None
        return Predictor(
            self._forward,
            manifest.effective_description,
            manifest.input_channels,
            manifest.output_rows is None,
            manifest.answer,
            manifest.input_layout.channels_first,
            own.predict if own else None,
            own.cover if own else None,
            manifest.max_points,
            manifest.arena.shared_per_tile / manifest.arena.tile,
        )

    def trace(self, points: ArrayLike, category: Category = None) -> tuple[Reals, Trace]:
        """One cloud's (rows, channels) output and, by kernel number, each tap's packed signs and the rows computed."""
        clouds = self._as_batch(_numbers(points)[None])
        output = self._new_output(clouds)[0]
        observations = self._engine.observe(clouds[0], self._categories(category, 1)[0], output)
        taps: Trace = {}
        for number, kernel in enumerate(self.manifest.kernels):
            parts = [part for part in observations if part.kernel == number and len(part.rows)]
            if kernel.tap and parts:
                rows = np.concatenate([part.rows for part in parts])
                bits = np.zeros((rows.max() + 1, kernel.tap.row_bytes), np.uint8)
                bits[rows] = np.frombuffer(b"".join(part.bits for part in parts), np.uint8).reshape(len(rows), -1)
                taps[number] = bits, np.bincount(rows) > 0
        return output, taps

    def self_test(self) -> SelfTestResult:
        """Run the artifact's stored cloud and compare with its stored answer."""
        return self._engine.self_test()

    def _as_batch(self, clouds: ArrayLike) -> NDArray[Any]:
        return PER_POINT.to_rows(_numbers(clouds), self.manifest.input_channels)[0]

    def _run(self, clouds: NDArray[Any], category: Category) -> Reals:
        return self._forward(clouds, self._categories(category, len(clouds)))

    def _forward(self, clouds: NDArray[Any], categories: list[int]) -> Reals:
        output = self._new_output(clouds)
        self._engine.run(clouds, categories, output)
        return output

    def _new_output(self, clouds: NDArray[Any]) -> Reals:
        manifest = self.manifest
        batch, count, _ = clouds.shape
        if not batch or not count:
            raise PoemError(f"the {'cloud' if batch else 'batch'} is empty")
        if count > manifest.max_points:
            raise PoemError(f"this network takes at most {manifest.max_points:,} points, not {count:,}; use predict")
        return np.empty((batch, manifest.output_rows or count, manifest.output_channels), FLOAT32)

    def _categories(self, category: Category, batch: int, required: bool = False) -> list[int]:
        """One index for each cloud, from one category for all of them or one each."""
        description = self.description
        names = description.categories if description else ()
        if category is None:
            if (required or self.manifest.takes_category) and len(names) != 1:
                choices = f": one of {', '.join(names)}" if names else ""
                raise PoemError(f"this network needs the object's category{choices}")
            return [0] * batch
        if not (self.manifest.takes_category or names):
            raise PoemError("this network takes no category")
        given = np.ravel(category).tolist()
        if not given or len(given) not in (1, batch):
            raise PoemError(f"expected one category, or one for each of {batch} clouds, found {len(given)}")
        indices = [description.category_index(item) if description and names else _index(item) for item in given]
        if (count := self.manifest.categories) and max(indices) >= count:
            raise PoemError(f"this network's categories run from 0 to {count - 1}, not to {max(indices)}")
        return indices * (batch // len(given))


def _index(category: object) -> int:
    if not str(category).isdecimal() or int(str(category)) >= 2**31:
        raise PoemError(f"this network's categories have no names; give a number from 0, not {category!r}")
    return int(str(category))


def _numbers(points: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(points)
    except (TypeError, ValueError) as error:
        raise PoemError(f"the points are not an array of numbers: {error}") from error
    if array.dtype.kind not in "fiu":
        raise PoemError(f"expected an array of real numbers, found {type(points).__name__} of dtype {array.dtype}")
    return array
