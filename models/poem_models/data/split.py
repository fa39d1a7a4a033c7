"""One split of a data set, in memory."""

from dataclasses import dataclass, replace

import numpy as np

from poem_runtime.format.description import Description

VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class Split:
    points: np.ndarray  # float32 (clouds, points, channels), normalised but not yet in a canonical frame
    labels: np.ndarray  # int64 (clouds,): the class, or for parts the category; zeros for scenes
    parts: np.ndarray | None  # int64 (clouds, points) for segmentation
    description: Description
    name: str = ""  # the split that `load` chose; "all" for a data set that is not divided

    def __len__(self) -> int:
        return len(self.points)

    def select(self, chosen: np.ndarray | slice) -> "Split":
        parts = None if self.parts is None else self.parts[chosen]
        return replace(self, points=self.points[chosen], labels=self.labels[chosen], parts=parts)

    def joined(self, other: "Split") -> "Split":
        return replace(
            self,
            points=np.concatenate([self.points, other.points]),
            labels=np.concatenate([self.labels, other.labels]),
            parts=None if self.parts is None or other.parts is None else np.concatenate([self.parts, other.parts]),
        )


def held_out(labels: np.ndarray, share: float = VALIDATION_SHARE) -> np.ndarray:
    """A fixed mask over `share` of each class: at least one cloud, but never a class's only one."""
    mask = np.zeros(len(labels), bool)
    # The legacy generator's stream is frozen, so the cut stays the same in every NumPy release.
    rng = np.random.RandomState(0)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        mask[members[: min(len(members) - 1, max(1, round(share * len(members))))]] = True
    return mask
