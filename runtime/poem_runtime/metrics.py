"""Scores for classification and segmentation, as fractions from 0 to 1."""

from collections.abc import Sequence

import numpy as np

from poem_runtime.format.description import Description

# The labels of each cloud's points. Clouds may differ in size.
PerPoint = np.ndarray | Sequence[np.ndarray]


def accuracy(predicted: np.ndarray, truth: np.ndarray) -> float:
    return float(np.mean(predicted == truth))


def class_accuracy(predicted: np.ndarray, truth: np.ndarray) -> float:
    """The mean over the classes that occur of each one's accuracy."""
    return _mean_of_group_means(predicted == truth, truth)


def choose_parts(logits: np.ndarray, categories: np.ndarray | None, part_offsets: Sequence[int]) -> np.ndarray:
    """Labels (clouds, points) from logits (clouds, points, parts), each among its own category's parts."""
    if categories is None or not part_offsets:
        return logits.argmax(-1)
    spans = [part_offsets[category : category + 2] for category in categories]
    return np.stack([first + cloud[:, first:end].argmax(-1) for cloud, (first, end) in zip(logits, spans, strict=True)])


def part_miou(
    predicted: PerPoint, truth: PerPoint, categories: np.ndarray, part_offsets: Sequence[int]
) -> tuple[float, float]:
    """Instance and class mIoU by ShapeNetPart's protocol: a part absent from both truth and prediction scores 1."""
    scores = np.empty(len(truth))
    for shape, category in enumerate(categories):
        overlap, union = _overlap_and_union(predicted[shape], truth[shape], part_offsets[-1])
        own = slice(*part_offsets[category : category + 2])
        scores[shape] = np.where(union[own] > 0, overlap[own] / np.maximum(union[own], 1), 1).mean()
    return float(scores.mean()), _mean_of_group_means(scores, categories)


def scene_miou(predicted: PerPoint, truth: PerPoint) -> tuple[float, float]:
    """The mean of each cloud's mIoU, and the mIoU of all points together. Only labels that occur count."""

    def miou(guess: np.ndarray, actual: np.ndarray) -> float:
        overlap, union = _overlap_and_union(guess, actual, 1 + int(max(guess.max(), actual.max())))
        return float(np.mean(overlap[union > 0] / union[union > 0]))

    return float(np.mean(list(map(miou, predicted, truth)))), miou(np.concatenate(predicted), np.concatenate(truth))


def score(
    predicted: PerPoint, labels: np.ndarray, parts: PerPoint | None, description: Description
) -> dict[str, float]:
    """Every score that suits the task. `labels` and `parts` are those of a data set's split."""
    if parts is None:
        predicted = np.asarray(predicted)
        return {"accuracy": accuracy(predicted, labels), "class_accuracy": class_accuracy(predicted, labels)}
    offsets = description.part_offsets
    instance, by_class = part_miou(predicted, parts, labels, offsets) if offsets else scene_miou(predicted, parts)
    overall = accuracy(np.concatenate(predicted), np.concatenate(parts))
    return {"accuracy": overall, "instance_miou": instance, "class_miou": by_class}


def _overlap_and_union(predicted: np.ndarray, truth: np.ndarray, labels: int) -> tuple[np.ndarray, np.ndarray]:
    overlap = np.bincount(truth[predicted == truth], minlength=labels)
    return overlap, np.bincount(predicted, minlength=labels) + np.bincount(truth, minlength=labels) - overlap


def _mean_of_group_means(values: np.ndarray, groups: np.ndarray) -> float:
    return float(np.mean([values[groups == group].mean() for group in np.unique(groups)]))
