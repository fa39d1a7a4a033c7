"""Tables for the terminal, Markdown, LaTeX and CSV. Names come from other people's files, so each escapes them."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

from poem_runtime import kinds, results
from poem_runtime.report.tables import ReportTable

NOTE_WIDTH = 110
# Punctuation that means something in Markdown, underscores at the edge of a word, and what makes a bare link.
MARKUP = re.compile(r"[\\`*\[\]|~$@]|\b_+|_+\b|:(?=//)|(?<=www)\.")
LATEX_SPECIALS = str.maketrans(
    {letter: f"\\{letter}" for letter in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    # At the start of a row, these would be taken for options of the line break before it.
    | {"[": "{[}", "*": "{*}"}
)


def to_terminal(tables: Sequence[ReportTable], heading: str = "") -> str:
    blocks = [results.printable(heading)] if heading else []
    for table in tables:
        rows = [list(map(results.printable, row)) for row in (table.header, *table.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = [
            (" " if table.dense else "  ")
            .join(
                cell.ljust(width) if column < table.text_columns else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            .rstrip()
            for row in rows
            if row
        ]
        blocks.append("\n".join([results.printable(table.title), *lines, *textwrap.wrap(table.note, NOTE_WIDTH)]))
    return "\n\n".join(blocks) + "\n"


def to_markdown(tables: Sequence[ReportTable], heading: str = "") -> str:
    blocks = [f"# {_escape(heading)}"] if heading else []
    for table in tables:
        rule = ["---" if column < table.text_columns else "---:" for column in range(len(table.header))]
        rows = [list(map(_escape, table.header)), rule, *(list(map(_escape, row)) for row in table.rows)]
        body = "\n".join(f"| {' | '.join(row)} |" for row in rows if row)
        blocks += filter(None, [f"## {table.title}", body, table.note])
    return "\n\n".join(blocks) + "\n"


def to_latex(tables: Sequence[ReportTable], heading: str = "") -> str:
    """A float for each table, to `\\input` or to copy from. One that is wider than the line is scaled to fit."""

    def escape(text: str) -> str:
        return results.printable(text).translate(LATEX_SPECIALS)

    blocks = [rf"% {kinds.MARK}: {results.printable(heading)}" + "\n" + r"% Needs \usepackage{booktabs,graphicx}"]
    for table in (table for table in tables if table.rows):
        header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in (table.header, *table.rows))
        columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
        lines = [
            r"\begin{table}[htbp]",
            r"\centering" + r"\setlength{\tabcolsep}{2pt}" * table.dense,
            rf"\caption{{{escape(f'{table.title}. {table.note}'.strip())}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            *(rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            *(r"\end{tabular}}", r"\end{table}"),
        ]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks) + "\n"


def to_csv(layers: Sequence[dict[str, Any]], benches: Sequence[dict[str, Any]]) -> str:
    """A row for each layer, with a column of milliseconds for each benchmark that has a profile."""
    timed = {f"ms_{number}": bench["layer_ms"] for number, bench in enumerate(benches, 1) if bench["layer_ms"]}
    return results.to_csv(
        [
            layer
            | {"kernels": " ".join(layer["kernels"])}
            | {key: ms.get(layer["name"], 0) for key, ms in timed.items()}
            for layer in layers
        ]
    )


def _escape(cell: str) -> str:
    """Markup is escaped with backslashes, and HTML as entities, since some renderers pass an escaped tag through."""
    escaped = MARKUP.sub(lambda found: "\\" + "\\".join(found[0]), results.printable(cell))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
