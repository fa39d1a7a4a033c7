"""Predictions as JSON, text, CSV and coloured clouds."""

import colorsys
import csv
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from poem_runtime.execution.predict import NO_LABEL, Prediction

GOLDEN_TURN = 0.618033988749895


def to_record(file: str, prediction: Prediction) -> dict[str, Any]:
    record = {"file": file, "dropped": prediction.dropped}
    if prediction.labels is not None:
        return record | {"labels": prediction.labels.tolist()}
    return record | {"label": prediction.label, "index": prediction.index, "logits": prediction.logits.tolist()}


def confidence(prediction: Prediction) -> float:
    """The softmax of the winning class."""
    return float(1 / np.exp(prediction.logits.astype(np.float64) - prediction.logits.max()).sum())


def label_counts(labels: np.ndarray, names: Sequence[str]) -> list[tuple[str, int]]:
    """How many points each label has, for those that have any."""
    counts = np.bincount(labels[labels != NO_LABEL])
    return [(names[at] if at < len(names) else str(at), int(counts[at])) for at in np.flatnonzero(counts).tolist()]


def to_line(file: str, prediction: Prediction, names: Sequence[str]) -> str:
    if prediction.labels is None:
        answer = f"{prediction.label} ({confidence(prediction):.0%})"
    else:
        answer = ", ".join(f"{name} {count:,}" for name, count in label_counts(prediction.labels, names))
    dropped = f"; {prediction.dropped:,} missing returns dropped" if prediction.dropped else ""
    return printable(f"{file}: {answer}{dropped}")


def printable(text: str) -> str:
    """Control characters spelled out, so that a name cannot break a line or steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def to_rows(file: str, prediction: Prediction, names: Sequence[str]) -> list[dict[str, Any]]:
    if prediction.labels is None:
        return [{"file": file, "label": prediction.label, "confidence": round(confidence(prediction), 4)}]
    return [{"file": file, "label": name, "points": count} for name, count in label_counts(prediction.labels, names)]


def to_csv(rows: Sequence[dict[str, Any]]) -> str:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        is_formula = isinstance(cell, str) and (cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in ("\t", "\r"))
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0] if rows else ())
    writer.writerows(map(inert, row.values()) for row in rows)
    return text.getvalue()


def label_colors(labels: np.ndarray) -> np.ndarray:
    """Bytes of red, green and blue. Neighbouring labels get distant hues, and NO_LABEL is grey."""
    hues = [(0.58 + label * GOLDEN_TURN) % 1 for label in range(int(labels.max()) + 1)]
    palette = [colorsys.hsv_to_rgb(hue, 0.75, (0.9, 0.7, 0.8)[label % 3]) for label, hue in enumerate(hues)]
    return (np.array([*palette, (0.5, 0.5, 0.5)]) * 255).astype(np.uint8)[labels]
