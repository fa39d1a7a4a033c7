"""Which classes are taken for which, and each class's scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def tally(predicted: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """Counts of shape (classes, classes + 1), by true class and then by answer. Tallies of several files add up.

    The last column is for answers that are no class, such as -1. Items whose truth is negative are left out.
    """
    known = np.ravel(truth) >= 0
    answers, rows = (np.ravel(labels)[known].astype(np.intp) for labels in (predicted, truth))
    columns = np.where((answers >= 0) & (answers < classes), answers, classes)
    return np.bincount(rows * (classes + 1) + columns, minlength=classes * (classes + 1)).reshape(classes, -1)


def by_class(counts: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """`classes`, with each one's scores from 0 to 1 or None where undefined, and the square `confusion` matrix."""

    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    columns = (counts.diagonal(), counts.sum(1), counts[:, :-1].sum(0), counts[:, -1])
    classes = [
        {
            "name": name,
            "count": true,
            "unanswered": unanswered,
            "recall": share(right, true),
            "precision": share(right, answered),
            "iou": share(right, true + answered - right),
        }
        for name, right, true, answered, unanswered in zip(names, *(c.tolist() for c in columns), strict=True)
    ]
    return {"classes": classes, "confusion": counts[:, :-1].tolist()}
