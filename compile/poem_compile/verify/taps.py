"""The places where an artifact's kernels report what they computed: packed signs, and lists of neighbours."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.ir.elementwise import Reals
from poem_compile.verify.findings import Finding
from poem_compile.verify.steered import SteeredModel, Values
from poem_runtime.format.records import Tap

Traced = tuple[NDArray[np.uint8], NDArray[np.bool_]]


def scale_of(values: NDArray[Any]) -> float:
    """The root mean square, never 0."""
    return float(np.sqrt(np.square(values[np.isfinite(values)], dtype=np.float64).sum() / values.size)) or 1.0


def channel_scales(margins: Values) -> NDArray[Any]:
    """A channel of one row says nothing of its own range, so the layer's is a floor."""
    return np.maximum(np.abs(margins).max(axis=(0, 1)), scale_of(margins))


class Tapped(ABC):
    """An ONNX tensor that kernels report on."""

    def __init__(self, tensor: ir.Value, node: ir.Node, taps: dict[int, Tap], finding: Finding) -> None:
        self.tensor, self.taps, self.finding = tensor, taps, finding
        self.value, self.operands = node.outputs[0], [value for value in node.inputs if value is not None]

    @property
    @abstractmethod
    def watched(self) -> list[ir.Value]:
        """The values that it reads from the model."""

    def start(self, trace: dict[int, Traced], shape: tuple[int, int, int]) -> None:
        self.trace, self.shape = trace, shape

    @abstractmethod
    def reported(self) -> Values:
        """The artifact's results for the row graph's value, with NaN where it reports none."""

    def given(self) -> Values:
        """The same for the ONNX tensor."""
        return self.reported()

    def follow_indices(self, steered: SteeredModel) -> bool:
        """Whether the last run changed where the artifact's bits belong."""
        return False

    @abstractmethod
    def judge(self, steered: SteeredModel) -> Finding:
        """Where the artifact differs from the last run."""


class TappedNeighbours(Tapped):
    @property
    def watched(self) -> list[ir.Value]:
        return [*self.operands, self.value]

    def reported(self) -> Values:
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


class TappedSigns(Tapped):
    def __init__(
        self,
        tensor: ir.Value,
        node: ir.Node,
        taps: dict[int, Tap],
        finding: Finding,
        factor: Reals,  # the ONNX tensor is the signs times this
        indices: dict[str, ir.Value],  # by the name of its ONNX tensor, each index that a tap's rows are grouped by
    ) -> None:
        super().__init__(tensor, node, taps, finding)
        self.factor, self.indices = factor, indices

    @property
    def watched(self) -> list[ir.Value]:
        return [*self.operands, *self.indices.values()]

    def start(self, trace: dict[int, Traced], shape: tuple[int, int, int]) -> None:
        super().start(trace, shape)
        self._groups: dict[str, NDArray[np.intp]] = {}

    def follow_indices(self, steered: SteeredModel) -> bool:
        before = self._groups
        self._groups = {name: steered.used(index)[..., 0].astype(np.intp) for name, index in self.indices.items()}
        return any(not np.array_equal(index, before.get(name, ())) for name, index in self._groups.items())

    def _planes(self) -> Iterator[tuple[Tap, slice, NDArray[np.bool_], NDArray[np.bool_]]]:
        """For each tap: its channels, its bits as a table, and which rows of that table are known."""
        for number, tap in self.taps.items():
            if number in self.trace and (not tap.index or tap.index in self._groups):
                packed, seen = self.trace[number]
                slots = self._groups[tap.index] if tap.index else self._slots(seen)
                seen = np.pad(seen, (0, max(0, slots.max() + 1 - len(seen))))
                if not (tap.exact or tap.index):
                    # A ball's padding is not computed, and must repeat any rounding flip of the ball's first point.
                    # Rows that are decided by counts may also be skipped as repeats; the model's own bits serve there.
                    slots = np.where(seen[slots], slots, slots[:, :1])
                bits = np.unpackbits(packed.take(slots, 0, mode="clip"), -1, tap.channels, "little").view(bool)
                yield tap, slice(tap.first_channel, tap.first_channel + tap.channels), bits, seen[slots][..., None]

    def _slots(self, seen: NDArray[np.bool_]) -> NDArray[np.intp]:
        """A part of a concatenation may have fewer rows than the whole: one for the cloud, or one for each centre."""
        count, neighbours, _ = self.shape
        if seen.all() and len(seen) in (1, count):
            return np.arange(len(seen))[:, None]
        return np.arange(count * neighbours).reshape(count, neighbours)

    def given(self) -> Values:
        return self.reported() * self.factor

    def reported(self) -> Values:
        total, planes = np.zeros(self.shape, np.float32), np.zeros(self.shape[2], np.float32)
        for _, channels, bits, known in self._planes():
            total[..., channels] += np.where(known, np.where(bits, np.float32(1), np.float32(-1)), np.float32("nan"))
            planes[channels] += 1
        with np.errstate(invalid="ignore"):
            return total / planes

    def judge(self, steered: SteeredModel) -> Finding:
        margins = np.broadcast_to(steered.table(self.operands[0]), self.shape)
        finding, scale = self.finding, channel_scales(margins)
        for tap, channels, bits, known in self._planes():
            margin = margins[: bits.shape[0], : bits.shape[1], channels]
            flipped = known & (bits != (margin >= 0 if tap.zero_is_positive else margin > 0))
            scales = scale[channels][np.nonzero(flipped)[2]]
            finding = finding.measured(int(known.sum()) * tap.channels, np.abs(margin[flipped]), scales)
        return finding
