"""How a network's own input and output shapes map to the (batch, rows, channels) arrays that kernels use."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from poem_runtime.errors import PoemError

POINTS = "points"
CHANNELS = "channels"


@dataclass(frozen=True)
class Layout:
    """The axes of one cloud's input or output, and how clouds are stacked.

    `shape` lists POINTS, CHANNELS, and the sizes of other axes: axes of length 1 and, in an output, fixed rows or the
    factors of the channels. `batch` says whether the graph puts clouds on a leading "axis", has them "merged" into
    the first axis of `shape`, or takes one cloud and has "none".
    """

    shape: tuple[int | str, ...] = (POINTS, CHANNELS)
    channels_first: bool = False
    batch: Literal["axis", "merged", "none"] = "axis"
    points: int | None = None  # the point count, if the graph fixes it

    @property
    def is_plain(self) -> bool:
        """Whether arrays are (batch, points, channels) of any size, or (batch, channels), and need no conversion."""
        return self in (PER_POINT, PER_CLOUD)

    def describe(self, channels: int) -> str:
        """The shape of one cloud, for messages: "(3, 1024)" or "(points, 3)"."""
        return f"({', '.join(map(str, self._sizes(self.points or POINTS, channels)))})"

    def to_rows(self, array: NDArray[Any], channels: int) -> tuple[NDArray[Any], bool]:
        """A (batch, points, channels) view of a caller's input, and whether the input had a batch axis."""
        batched = array.ndim == len(self.shape) + 1
        sizes = array.shape[batched:]
        count = sizes[self.shape.index(POINTS)] if len(sizes) == len(self.shape) else 0
        if sizes != self._sizes(self.points or count, channels):
            expected = self.describe(channels)
            raise PoemError(f"expected points of shape {expected} or (batch, {expected[1:]}, got {array.shape}")
        clouds = len(array) if batched else 1
        if self.channels_first:
            return array.reshape(clouds, channels, count).transpose(0, 2, 1), batched
        return array.reshape(clouds, count, channels), batched

    def from_rows(self, array: NDArray[Any], batched: bool) -> NDArray[Any]:
        """A (batch, rows, channels) array in the graph's own shape, less the batch axis unless `batched`."""
        clouds, rows, channels = array.shape
        if self.channels_first:
            array = np.ascontiguousarray(array.transpose(0, 2, 1))
        stacked = array.reshape(clouds, *map(int, self._sizes(rows, channels)))
        if clouds == 1 and not (batched and self.batch == "axis"):
            return stacked.reshape(stacked.shape[1:])
        return stacked.reshape(-1, *stacked.shape[2:]) if self.batch == "merged" else stacked

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "shape": list(self.shape)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Layout":
        return cls(tuple(fields["shape"]), fields["channels_first"], fields["batch"], fields["points"])

    def _sizes(self, points: int | str, channels: int) -> tuple[int | str, ...]:
        return tuple(points if axis == POINTS else channels if axis == CHANNELS else axis for axis in self.shape)


PER_POINT = Layout()
PER_CLOUD = Layout((CHANNELS,))
