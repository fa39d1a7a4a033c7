"""What a network's output means, in NumPy: a label for each row, and how sure it is."""

from collections.abc import Sequence

import numpy as np

NO_LABEL = -1
LABELS_AT_ONCE = 1 << 16


def judge(outputs: np.ndarray, answer: str, temperature: float, choices: range) -> tuple[np.ndarray, np.ndarray]:
    """The best of `choices` for each row of outputs, and its probability. `answer` is as in the manifest."""
    values = outputs.astype(np.float64)
    if answer == "class":
        return values[:, 0].astype(np.int32), np.ones(len(values))
    if answer == "probability":
        return (values[:, 0] > 0.5).astype(np.int32), np.maximum(values[:, 0], 1 - values[:, 0])
    # A single logit is class 1's lead over class 0.
    values = np.column_stack([np.zeros(len(values)), values]) if values.shape[1] == 1 else values
    values = values[:, choices.start : choices.stop] if choices else values
    with np.errstate(invalid="ignore"):
        confidences = 1 / np.exp((values - values.max(1, keepdims=True)) / temperature).sum(1)
    return (choices.start + values.argmax(1)).astype(np.int32), confidences


def label_totals(labels: np.ndarray) -> np.ndarray:
    """How many points each label has. Counting widens the labels, so it takes a block at a time."""
    totals = np.zeros(int(labels.max(initial=0)) + 2, np.int64)
    for first in range(0, len(labels), LABELS_AT_ONCE):
        totals += np.bincount(labels[first : first + LABELS_AT_ONCE].astype(np.intp) - NO_LABEL, minlength=len(totals))
    return totals[1:]


def parts_of(category: int, part_offsets: Sequence[int]) -> range:
    """The labels that a category owns. Empty where every label is allowed."""
    return range(*part_offsets[category : category + 2]) if part_offsets else range(0)
