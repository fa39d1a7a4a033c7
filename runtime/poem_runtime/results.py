"""Predictions as JSON, text, CSV and coloured clouds."""

import colorsys
import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np

from poem_runtime.clouds.cloud import Cloud
from poem_runtime.execution.predict import NO_LABEL, Prediction

GOLDEN_TURN = 0.618033988749895


@dataclass(frozen=True)
class Source:
    """A file, or one frame of a recording."""

    file: str
    topic: str | None = None
    frame: int | None = None
    time: float | None = None

    def __str__(self) -> str:
        return self.file if self.frame is None else f"{self.file} frame {self.frame}"

    def to_record(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Note:
    """What users should know beside the results, such as a recording's frame rate."""

    message: str


@dataclass(frozen=True)
class Failure:
    source: Source
    message: str

    def to_record(self) -> dict[str, Any]:
        return self.source.to_record() | {"error": self.message}


@dataclass(frozen=True, eq=False)
class Labelled:
    source: Source
    cloud: Cloud
    prediction: Prediction
    names: Sequence[str]  # the model's labels

    @property
    def labels(self) -> np.ndarray | None:
        """For segmentation, a label for each row of the file: NO_LABEL for those that were left out."""
        labels = self.prediction.labels
        return None if labels is None else self.cloud.per_row(labels, NO_LABEL)

    def to_record(self) -> dict[str, Any]:
        prediction = self.prediction
        record = self.source.to_record() | {"dropped": prediction.dropped}
        record |= {"confidence": prediction.confidence, "unknown": prediction.unknown}
        if (labels := self.labels) is not None:
            return record | {"labels": labels.tolist()}
        return record | {"label": prediction.label, "index": prediction.index, "logits": prediction.logits.tolist()}

    def to_line(self) -> str:
        prediction = self.prediction
        if prediction.labels is None:
            sure = f"{prediction.confidence:.0%}"
            answer = (
                f"unknown (best guess: {prediction.label}, {sure})"
                if prediction.unknown
                else f"{prediction.label} ({sure})"
            )
        else:
            answer = ", ".join(f"{name} {count:,}" for name, count in label_counts(prediction.labels, self.names))
            answer = f"unknown (best guess: {answer})" if prediction.unknown else answer
        dropped = f"; {prediction.dropped:,} missing returns dropped" if prediction.dropped else ""
        return printable(f"{self.source}: {answer}{dropped}")

    def to_rows(self) -> list[dict[str, Any]]:
        prediction = self.prediction
        if prediction.labels is None:
            rows: list[dict[str, Any]] = [{"label": prediction.label, "confidence": round(prediction.confidence, 4)}]
        else:
            rows = [{"label": name, "points": count} for name, count in label_counts(prediction.labels, self.names)]
        return [row | {"unknown": json.dumps(prediction.unknown)} for row in rows]


Result = Labelled | Failure | Note


def label_counts(labels: np.ndarray, names: Sequence[str]) -> list[tuple[str, int]]:
    """How many points each label has, for those that have any."""
    counts = np.bincount(labels[labels != NO_LABEL])
    return [(names[at] if at < len(names) else str(at), int(counts[at])) for at in np.flatnonzero(counts).tolist()]


def printable(text: str) -> str:
    """Control characters spelled out, so that a name cannot break a line or steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def written_as_json(results: Iterable[Result], file: TextIO) -> Iterator[Result]:
    """Pass the results on, writing them as one list. None is kept, since a recording may have any length."""
    opening = "["
    for result in results:
        if not isinstance(result, Note):
            file.write(opening + json.dumps(result.to_record()))
            opening = ", "
        yield result
    file.write("[]\n" if opening == "[" else "]\n")


def written_as_csv(results: Iterable[Result], file: TextIO, with_frames: bool) -> Iterator[Result]:
    """Pass the results on, writing their rows."""
    keys = ("file", "frame", "time") if with_frames else ("file",)
    for result in results:
        if isinstance(result, Labelled) and (rows := result.to_rows()):
            source = {key: getattr(result.source, key) for key in keys}
            file.write(to_csv([source | row for row in rows], header=not file.tell()))
        yield result


def to_csv(rows: Sequence[dict[str, Any]], header: bool = True) -> str:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        is_formula = isinstance(cell, str) and (cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in ("\t", "\r"))
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    writer = csv.writer(text)
    if header:
        writer.writerow(rows[0] if rows else ())
    writer.writerows(map(inert, row.values()) for row in rows)
    return text.getvalue()


def label_colors(labels: np.ndarray) -> np.ndarray:
    """Bytes of red, green and blue. Neighbouring labels get distant hues, and NO_LABEL is grey."""
    hues = [(0.58 + label * GOLDEN_TURN) % 1 for label in range(int(labels.max()) + 1)]
    palette = [colorsys.hsv_to_rgb(hue, 0.75, (0.9, 0.7, 0.8)[label % 3]) for label, hue in enumerate(hues)]
    return (np.array([*palette, (0.5, 0.5, 0.5)]) * 255).astype(np.uint8)[labels]
