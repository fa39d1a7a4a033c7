"""Scores on a data set as tables: overall, by class, and as a confusion matrix. `scores` is what `evaluate` gives."""

from typing import Any

from poem_runtime.report.tables import ReportTable, percent

Scores = dict[str, Any]

OVERALL = {
    "accuracy": "Accuracy",
    "class_accuracy": "Mean class accuracy",
    "miou": "mIoU",
    "instance_miou": "Instance mIoU",
    "class_miou": "Class mIoU",
}
MOST_IN_MATRIX = 64


def occurring(scores: Scores) -> list[int]:
    """The classes that are in the data or among the answers."""
    return [number for number, entry in enumerate(scores.get("classes", ())) if entry["iou"] is not None]


def overall(scores: Scores) -> ReportTable:
    rows = [[name, percent(scores[key])] for key, name in OVERALL.items() if key in scores]
    return ReportTable("Scores", ["", f"{scores['count']:,} clouds ({scores['split']})"], rows)


def by_class(scores: Scores) -> ReportTable:
    rows = []
    for number in occurring(scores):
        entry = scores["classes"][number]
        answers = zip(scores["confusion"][number], scores["classes"], strict=True)
        mistakes = [(count, other["name"]) for count, other in answers if other is not entry]
        count, name = max([*mistakes, (entry["unanswered"], "unknown")], key=lambda mistake: mistake[0])
        figures = (percent(entry[key]) for key in ("recall", "precision", "iou"))
        rows.append([entry["name"], f"{name} ({count:,})" if count else "", f"{entry['count']:,}", *figures])
    header = ["Class", "Most often taken for", "Count", "Recall", "Precision", "IoU"]
    return ReportTable("Scores by class", header, rows, text_columns=2)


def confusion(scores: Scores) -> ReportTable:
    shown = occurring(scores)
    if len(shown) > MOST_IN_MATRIX:
        return ReportTable("Confusion matrix", [], [], f"With {len(shown)} classes it is only in the JSON.")
    rows = [
        [f"{row} {scores['classes'][row]['name']}"]
        + [f"{count:,}" if (count := scores["confusion"][row][column]) else "." for column in shown]
        for row in shown
    ]
    note = "A row for each true class, and a column for each answer."
    return ReportTable("Confusion matrix", ["", *map(str, shown)], rows, note, dense=True)


def detail(scores: Scores) -> list[ReportTable]:
    return [by_class(scores), confusion(scores)] if occurring(scores) else []
