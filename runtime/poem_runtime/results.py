"""Predictions as JSON, text and CSV."""

import colorsys
import csv
import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, TextIO

import numpy as np

from poem_runtime.clouds.cloud import Cloud
from poem_runtime.execution.answers import LABELS_AT_ONCE, NO_LABEL, label_totals
from poem_runtime.execution.predict import Prediction
from poem_runtime.format.description import Description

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


@dataclass(frozen=True)
class Summary:
    """A segmented scan in a few numbers."""

    totals: list[int]  # the points of each label
    dropped: int
    confidence: float
    unknown: bool

    @classmethod
    def of(cls, prediction: Prediction) -> "Summary":
        totals = label_totals(np.asarray(prediction.labels)).tolist()
        return cls(totals, prediction.dropped, prediction.confidence, prediction.unknown)


@dataclass(frozen=True, eq=False)
class Written:
    """A file of a survey, whose labels are in `out` alone."""

    source: Source
    summary: Summary
    description: Description
    out: str | None = None

    def to_record(self) -> dict[str, Any]:
        summary, scene = self.summary, self.description.scene
        record = self.source.to_record() | {key: getattr(summary, key) for key in ("dropped", "confidence", "unknown")}
        if scene:
            totals = chain(summary.totals, repeat(0))
            classes = zip(self.description.labels, scene.codes, totals, strict=False)
            record["classes"] = [{"label": name, "code": code, "points": count} for name, code, count in classes]
        return record | ({"out": self.out} if self.out else {})

    def to_line(self, more: str = "") -> str:
        answer = ", ".join(f"{row['label']} {row['points']:,}" for row in self.to_rows())
        answer = f"unknown (best guess: {answer})" if self.summary.unknown else answer
        return _line(self.source, answer + more, self.summary.dropped)

    def to_rows(self) -> list[dict[str, Any]]:
        names, unknown = self.description.labels, json.dumps(self.summary.unknown)
        return [
            {"label": names[label] if label < len(names) else str(label), "points": count, "unknown": unknown}
            for label, count in enumerate(self.summary.totals)
            if count
        ]


@dataclass(frozen=True, eq=False)
class Labelled:
    source: Source
    cloud: Cloud | None  # None for a scan that was read in blocks, whose prediction has a label for each row
    prediction: Prediction
    description: Description

    @property
    def labels(self) -> np.ndarray | None:
        """For segmentation, a label for each row of the file: NO_LABEL for those that were left out."""
        labels = self.prediction.labels
        return labels if labels is None or self.cloud is None else self.cloud.per_row(labels, NO_LABEL)

    def to_record(self) -> dict[str, Any]:
        prediction = self.prediction
        if (labels := self.labels) is not None:
            objects = {} if prediction.objects is None else {"objects": [o.to_record() for o in prediction.objects]}
            return self._summarised().to_record() | objects | {"labels": labels}
        record = self.source.to_record() | {"dropped": prediction.dropped}
        record |= {"confidence": prediction.confidence, "unknown": prediction.unknown}
        return record | {"label": prediction.label, "index": prediction.index, "logits": prediction.logits.tolist()}

    def to_line(self) -> str:
        prediction = self.prediction
        if prediction.objects is not None:
            counts = Counter("unknown" if one.unknown else one.label for one in prediction.objects).most_common()
            listed = ", ".join(f"{name} {count:,}" for name, count in counts)
            return self._summarised().to_line(f"; objects: {listed or 'none'}")
        if prediction.labels is not None:
            return self._summarised().to_line()
        label, sure = prediction.label, f"{prediction.confidence:.0%}"
        answer = f"unknown (best guess: {label}, {sure})" if prediction.unknown else f"{label} ({sure})"
        return _line(self.source, answer, prediction.dropped)

    def to_rows(self) -> list[dict[str, Any]]:
        prediction = self.prediction
        if prediction.objects is not None:
            return [one.to_row() for one in prediction.objects]
        if prediction.labels is not None:
            return self._summarised().to_rows()
        confidence, unknown = round(prediction.confidence, 4), json.dumps(prediction.unknown)
        return [{"label": prediction.label, "confidence": confidence, "unknown": unknown}]

    def _summarised(self) -> Written:
        return Written(self.source, Summary.of(self.prediction), self.description)


Result = Labelled | Written | Failure | Note


def _line(source: Source, answer: str, dropped: int) -> str:
    return printable(f"{source}: {answer}" + (f"; {dropped:,} missing returns dropped" if dropped else ""))


def printable(text: str) -> str:
    """Control characters spelled out, so that a name cannot break a line or steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def written_as_json(results: Iterable[Result], file: TextIO) -> Iterator[Result]:
    """Pass the results on, writing them as one list. None is kept, since a recording may have any length."""
    opening = "["
    for result in results:
        if not isinstance(result, Note):
            file.writelines(chain([opening], _json_pieces(result.to_record())))
            opening = ", "
        yield result
    file.write("[]\n" if opening == "[" else "]\n")


def _json_pieces(record: dict[str, Any]) -> Iterator[str]:
    """As a list, a large scan's labels would take many times the memory that labelling it did."""
    labels = record.pop("labels", None)
    if labels is None:
        yield json.dumps(record)
        return
    yield json.dumps(record)[:-1] + ', "labels": ['
    for first in range(0, len(labels), LABELS_AT_ONCE):
        yield ", " * (first > 0) + json.dumps(labels[first : first + LABELS_AT_ONCE].tolist())[1:-1]
    yield "]}"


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
