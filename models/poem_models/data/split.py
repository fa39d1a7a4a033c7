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
    counts: np.ndarray | None = None  # int64 (clouds,): the distinct points, which come first; the rest repeat them
    scanned: bool = False  # from a sensor, as a user's own folder is, and not from CAD models

    def __len__(self) -> int:
        return len(self.points)

    def select(self, chosen: np.ndarray | slice) -> "Split":
        parts = None if self.parts is None else self.parts[chosen]
        counts = None if self.counts is None else self.counts[chosen]
        return replace(self, points=self.points[chosen], labels=self.labels[chosen], parts=parts, counts=counts)


def held_out(labels: np.ndarray, share: float = VALIDATION_SHARE) -> np.ndarray:
    """A fixed mask over `share` of each class: at least one cloud, but never a class's only one."""
    mask = np.zeros(len(labels), bool)
    # The legacy generator's stream is frozen, so the cut stays the same in every NumPy release.
    rng = np.random.RandomState(0)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        mask[members[: min(len(members) - 1, max(1, round(share * len(members))))]] = True
    return mask
