"""Compare an artifact with its source model, layer by layer.

In a 1-bit network one flipped bit changes everything after it, so two free runs say little about where a fault is.
Here ONNX Runtime is steered: each layer is fed the signs and neighbours that the artifact computed. A difference then
belongs to the layer that shows it, and its distance from the threshold tells rounding from a fault.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from poem_compile.frontend import Imported, import_onnx
from poem_compile.ir.elementwise import Reals
from poem_compile.verify.findings import OUTPUT_ROUNDING, Comparison, Finding
from poem_compile.verify.matching import ANOTHER_MODEL, match
from poem_compile.verify.steered import SteeredModel
from poem_compile.verify.taps import Tapped, scale_of
from poem_compile.verify.untapped import UntappedSigns, decide_close_signs
from poem_runtime.errors import PoemError
from poem_runtime.execution.model import Model

__all__ = ["Comparison", "compare"]

Source = str | os.PathLike[str] | onnx.ModelProto

USUAL_POINTS = 1024


def compare(
    model: Model, source: Source, clouds: NDArray[Any], categories: Sequence[int] | NDArray[Any] | None = None
) -> Comparison:
    """Compare on (clouds, points, channels), whatever the graph's own layout.

    An artifact does not say which of a graph's outputs it computes, so it is sound if it agrees with any.
    """
    if not len(clouds):
        raise PoemError("there are no clouds to compare on")
    faulty = []
    for output in _outputs(source):
        try:
            comparison = _Comparer(model, import_onnx(source, output)).on_clouds(clouds, categories)
        except PoemError as error:
            refusal = error
            continue
        if not comparison.fault:
            return comparison
        faulty.append(comparison)
    if not faulty:
        raise refusal
    return faulty[0]


def _outputs(source: Source) -> Iterator[str | None]:
    yield None
    with suppress(OSError, DecodeError):  # the importer has already said what is wrong with such a file
        graph = (source if isinstance(source, onnx.ModelProto) else onnx.load(source, load_external_data=False)).graph
        if len(graph.output) > 1:
            yield from (output.name for output in graph.output)


class _Comparer:
    def __init__(self, model: Model, imported: Imported) -> None:
        self._model, self._imported = model, imported
        self._places = match(model.manifest, imported)
        self._tapped = [place for place in self._places if isinstance(place, Tapped)]
        self._untapped = [place for place in self._places if isinstance(place, UntappedSigns)]
        watched = [value for place in self._places for value in place.watched]
        self._steered = SteeredModel(imported, [place.tensor for place in self._places], watched)

    def on_clouds(self, clouds: NDArray[Any], categories: Sequence[int] | NDArray[Any] | None) -> Comparison:
        clouds = np.asarray(clouds, np.float32)
        clear: list[list[Finding]] = []
        doubtful: list[list[Finding]] = []
        for number, cloud in enumerate(clouds):
            findings = self._on_cloud(cloud, None if categories is None else categories[number])
            in_doubt = _has_fault(findings) and any(signs.nearly_flips(self._steered) for signs in self._untapped)
            (doubtful if in_doubt else clear).append(findings)
        # After a real product, not even NumPy rounds as the kernels do, so the flip of a sign that none of them reports
        # looks like a fault further on. Such flips are rare: if half the clouds seem to have one, it is a fault.
        if len(doubtful) >= len(clear):
            clear, doubtful = clear + doubtful, []
        totals = tuple(reduce(add, layer) for layer in zip(*clear, strict=True))
        return Comparison(len(clear), clouds.shape[1], totals, len(doubtful), self._points_used_by_the_model(clouds[0]))

    def _on_cloud(self, cloud: Reals, category: int | None) -> list[Finding]:
        found, trace = self._model.trace(cloud, category)
        self._steered.count_cells(cloud, category or 0)
        for tapped in self._tapped:
            tapped.start(trace, self._steered.shape_of(tapped.value, len(cloud)))
        for signs in self._untapped:
            signs.start(self._steered.shape_of(signs.value, len(cloud)))
        found = self._imported.output_layout.from_rows(found[None], False).reshape(-1)
        findings = self._judged(found, cloud, category or 0)
        if self._untapped and _has_fault(findings):
            decide_close_signs(self._imported.graph, cloud, category or 0, self._tapped, self._untapped)
            findings = self._judged(found, cloud, category or 0)
        return findings

    def _judged(self, found: Reals, cloud: Reals, category: int) -> list[Finding]:
        # Bits that were computed before a grouping can be placed only once its index is known, which in turn may depend
        # on earlier bits. Each run settles at least one more layer.
        for _ in range(len(self._tapped) + 1):
            expected = self._steered.run(cloud, category, {place.tensor: place.given() for place in self._places})
            if not sum(tapped.follow_indices(self._steered) for tapped in self._tapped):
                break
        if found.size != expected.size:
            sizes = f"{expected.size:,} numbers for a cloud, not {found.size:,}"
            raise PoemError(f"{ANOTHER_MODEL}: this one gives {sizes}")
        different = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
        output = Finding("output", str(self._imported.model.graph.outputs[0].name), "outputs", OUTPUT_ROUNDING)
        output = output.measured(found.size, np.abs(found[different] - expected[different]), scale_of(expected))
        return [*(place.judge(self._steered) for place in self._places), output]

    def _points_used_by_the_model(self, cloud: Reals) -> int:
        """If the artifact takes one point count only, a larger count that the model makes use of. Otherwise 0.

        Such an artifact agrees on every cloud that it accepts, and yet is not the network.
        """
        if not self._model.manifest.input_layout.points:
            return 0
        count = len(cloud) * max(2, USUAL_POINTS // len(cloud))
        more = np.random.RandomState(0).uniform(-2, 2, (count - len(cloud), cloud.shape[1])).astype(np.float32)
        short, long = (self._steered.run_freely(points) for points in (cloud, np.concatenate([cloud, more])))
        if short is None or long is None or long.shape != short.shape:
            return 0
        return 0 if np.allclose(long, short, 0, OUTPUT_ROUNDING * scale_of(short), equal_nan=True) else count


def _has_fault(findings: Sequence[Finding]) -> bool:
    return any(finding.verdict == "fault" for finding in findings)
