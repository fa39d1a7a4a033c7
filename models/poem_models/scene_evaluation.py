"""Scoring a scene model on labelled scans: every point, with the label that `poem run` gives it. Needs no PyTorch."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from poem_models.data.surveys import LabelledScan, Survey
from poem_runtime import confusion
from poem_runtime.clouds import Cloud
from poem_runtime.clouds.cloud import POINTS_AT_ONCE
from poem_runtime.errors import PoemError
from poem_runtime.execution.answers import NO_LABEL
from poem_runtime.execution.predict import Predictor
from poem_runtime.format.description import LARGEST_CODE, Description
from poem_runtime.progress import shown
from poem_runtime.survey.neighbours import Surroundings, in_turn


def evaluate_scenes(predictor: Predictor, survey: Survey, split: str | None, up: str | None) -> dict[str, Any]:
    """`miou` is the mean IoU of the classes that the scans have. Points of any other code are `ignored`."""
    description = predictor.description
    split, scans = survey.chosen(split)
    labels_of, classes = _label_table(description, survey), len(description.labels)
    names = [scan.name for scan in scans]
    turns = shown(zip(scans, in_turn(names, predictor.coverer, up), strict=True), "scoring", len(scans), "scans")
    counts, points, unknown = np.zeros((classes, classes + 1), np.int64), 0, 0
    each: list[dict[str, Any]] = []
    for scan, (_, around) in turns:
        own, rows, is_unknown = _tally(predictor, scan, around, labels_of, up)
        counts, points, unknown = counts + own, points + rows, unknown + is_unknown
        if own.any():
            ious = {entry["name"]: entry["iou"] for entry in confusion.by_class(own, description.labels)["classes"]}
            each.append({"name": scan.name, "miou": _mean_iou(own), "iou": ious})
    if not counts.any():
        known = zip(description.labels, predictor.coverer.scene.codes, strict=True)
        listed = ", ".join(f"{code} ({name})" for name, code in known)[:200]
        raise PoemError(f"no point has one of the model's class codes: {listed}")
    scores = {"accuracy": int(counts.trace()) / int(counts.sum()), "miou": _mean_iou(counts)}
    scores |= {"instance_miou": fmean(scan["miou"] for scan in each), "unknown": unknown / len(scans)}
    facts = {"count": len(scans), "split": split, "points": description.preprocessing.points}
    facts |= {"scan_points": points, "ignored": points - int(counts.sum())}
    return scores | facts | confusion.by_class(counts, description.labels) | {"scans": each}


def _label_table(description: Description, survey: Survey) -> np.ndarray:
    """The label for each code, and last for -1.

    A benchmark's classes are matched by name where the model knows them under other codes.
    """
    assert description.scene
    labels = description.scene.labels_by_code
    positions = {name.casefold().replace("_", " ").replace("-", " "): at for at, name in enumerate(description.labels)}
    by_name = {code: positions[name] for code, name in survey.names.items() if name in positions}
    if any(labels.get(code) != label for code, label in by_name.items()):
        labels = by_name | {code: by_name[kept] for code, kept in survey.merged.items() if kept in by_name}
    table = np.full(LARGEST_CODE + 2, NO_LABEL, np.min_scalar_type(-len(description.labels)))
    table[list(labels)] = list(labels.values())
    return table


def _tally(
    predictor: Predictor, scan: LabelledScan, around: Surroundings, labels_of: np.ndarray, up: str | None
) -> tuple[np.ndarray, int, bool]:
    """The confusion, the number of points, and whether the answer is unknown."""
    truths, points = [], 0

    def noted() -> Iterator[Cloud]:
        nonlocal points
        for block in scan.blocks():
            truths.append(block.per_row(labels_of[block.classes], NO_LABEL))
            points += len(block)
            yield block

    try:
        found = predictor.predict_blocks(noted(), up, around=around.records(), title=Path(scan.name).name)
    except PoemError as error:
        named = any(str(error).startswith(str(name)) for name in (scan.name, *scan.files))
        raise error if named else PoemError(f"{scan.name}: {error}") from None
    truth, answers, classes = np.concatenate(truths), np.asarray(found.labels), len(predictor.description.labels)
    blocks = (slice(first, first + POINTS_AT_ONCE) for first in range(0, len(truth), POINTS_AT_ONCE))
    return np.sum([confusion.tally(answers[rows], truth[rows], classes) for rows in blocks], 0), points, found.unknown


def _mean_iou(counts: np.ndarray) -> float:
    entries = confusion.by_class(counts, [""] * len(counts))["classes"]
    return fmean(entry["iou"] for entry in entries if entry["count"])
