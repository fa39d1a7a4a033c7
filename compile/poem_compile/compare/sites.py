"""The places where an artifact's kernels report what they computed: packed signs, and lists of neighbours."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.compare.findings import LIKELY_ROUNDING, Finding
from poem_compile.compare.steered import SteeredModel, Table
from poem_runtime.records import Tap

Traced = tuple[NDArray[np.uint8], NDArray[np.bool_]]


def scale_of(values: NDArray[Any]) -> float:
    """The root mean square, never 0."""
    return float(np.sqrt(np.square(values[np.isfinite(values)], dtype=np.float64).sum() / values.size)) or 1.0


def _channel_scales(margins: Table) -> NDArray[Any]:
    """A channel of one row says nothing of its own range, so the layer's is a floor."""
    return np.maximum(np.abs(margins).max(axis=(0, 1)), scale_of(margins))


def nearly_flips(margins: Table) -> bool:
    """Exact zeros do not count: they come from counts or from a ReLU, and every implementation finds them."""
    return bool(((margins != 0) & (np.abs(margins) <= LIKELY_ROUNDING * _channel_scales(margins))).any())


class Site(ABC):
    """An ONNX tensor that kernels report on."""

    def __init__(self, tensor: ir.Value, node: ir.Node, taps: dict[int, Tap], finding: Finding) -> None:
        self.tensor, self.taps, self.finding = tensor, taps, finding
        self.value, self.operands = node.outputs[0], [value for value in node.inputs if value is not None]
        self.watched = list(self.operands)

    def start(self, trace: dict[int, Traced], shape: tuple[int, int, int]) -> None:
        self.trace, self.shape = trace, shape

    @abstractmethod
    def given(self) -> Table:
        """The artifact's values for the tensor, with NaN where it reports none."""

    def follow_indices(self, steered: SteeredModel) -> bool:
        """Whether the last run changed where the artifact's bits belong."""
        return False

    @abstractmethod
    def judge(self, steered: SteeredModel) -> Finding:
        """Where the artifact differs from the last run."""


class Neighbours(Site):
    def given(self) -> Table:
        (number,) = self.taps
        return np.ascontiguousarray(self.trace[number][0]).view("<i4")[:, : self.shape[1], None].astype(np.float64)

    def judge(self, steered: SteeredModel) -> Finding:
        reference, queries = (steered.table(value)[:, 0].astype(np.float64) for value in self.operands)
        found, expected = (table[..., 0].astype(np.intp) for table in (self.given(), steered.table(self.value)))
        centres = np.nonzero(found != expected)[0]
        squares = [np.square(reference[x[found != expected]] - queries[centres]).sum(axis=1) for x in (found, expected)]
        return self.finding.measured(
            found.size, np.abs(squares[0] - squares[1]), scale_of(np.square(reference).sum(axis=1))
        )


class Signs(Site):
    factor: NDArray[np.float32] | float = 1.0  # the ONNX tensor is the signs times this
    indices: dict[str, ir.Value]  # by the name of its ONNX tensor, each index that a tap's rows are grouped by

    def start(self, trace: dict[int, Traced], shape: tuple[int, int, int]) -> None:
        super().start(trace, shape)
        self._groups: dict[str, NDArray[np.intp]] = {}

    def follow_indices(self, steered: SteeredModel) -> bool:
        before = self._groups
        self._groups = {name: steered.used(index)[..., 0].astype(np.intp) for name, index in self.indices.items()}
        return any(not np.array_equal(index, before.get(name, ())) for name, index in self._groups.items())

    def _planes(self) -> list[tuple[Tap, slice, NDArray[np.bool_]]]:
        planes = []
        for number, tap in self.taps.items():
            if number not in self.trace or (tap.index and tap.index not in self._groups):
                continue
            packed, seen = self.trace[number]
            if tap.index:
                packed = packed[self._groups[tap.index]]
            else:
                count, neighbours = self._rows_of(len(packed))
                # A ball's padding is not computed. It repeats the ball's first point.
                slots = np.arange(count * neighbours).reshape(count, neighbours)
                packed = packed[np.where(np.isin(slots, np.flatnonzero(seen)), slots, slots[:, :1])]
            bits = np.unpackbits(packed, axis=-1, count=tap.channels, bitorder="little").view(bool)
            planes.append((tap, slice(tap.first_channel, tap.first_channel + tap.channels), bits))
        return planes

    def _rows_of(self, computed: int) -> tuple[int, int]:
        """A part of a concatenation may have fewer rows than the whole: one for the cloud, or one for each centre."""
        count, neighbours, _ = self.shape
        return (1, 1) if computed == 1 and count > 1 else (count, 1 if computed == count else neighbours)

    def given(self) -> Table:
        total, planes = np.zeros(self.shape, np.float32), np.zeros(self.shape[2], np.float32)
        for _, channels, bits in self._planes():
            total[..., channels] += np.where(bits, np.float32(1), np.float32(-1))
            planes[channels] += 1
        with np.errstate(invalid="ignore"):
            return total / planes * self.factor

    def judge(self, steered: SteeredModel) -> Finding:
        margins = np.broadcast_to(steered.table(self.operands[0]), self.shape)
        finding, scale = self.finding, _channel_scales(margins)
        for tap, channels, bits in self._planes():
            margin = margins[: bits.shape[0], : bits.shape[1], channels]
            flipped = bits != (margin >= 0 if tap.zero_is_positive else margin > 0)
            finding = finding.measured(flipped.size, np.abs(margin[flipped]), scale[channels][np.nonzero(flipped)[2]])
        return finding
