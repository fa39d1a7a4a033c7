"""Numbers in text files, as other systems and locales print them."""

import io
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TextIO

import numpy as np

from poem_runtime.errors import PoemError

LINES_AT_ONCE = 1 << 14
MAX_LINE = 1 << 16
# Microsoft's C library prints -1.#IND00, 1.#QNAN or 1.#INF, at low precision 1.#J or -1.$, and since 2015 -nan(ind).
NOT_FINITE = re.compile(r"[-+]?(?:1[.,](?:#[A-Z]+\d*(?:e[-+]\d+)?|\$)|(?i:nan)\(\w*\)|\N{INFINITY})")
DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")


def open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        if b"\0" in file.read(1024):
            raise PoemError("not UTF-8 text: it is a binary file, or was saved as UTF-16")
    return path.open(encoding="utf-8-sig", errors="replace")


def bounded_lines(file: TextIO) -> Iterator[str]:
    """A file's lines, without reading the whole of one that never ends."""

    def batches() -> Iterator[list[str]]:
        while text := file.read(MAX_LINE) + file.readline(MAX_LINE):
            lines = io.StringIO(text).readlines()
            if len(lines[-1]) >= MAX_LINE:
                raise PoemError(f"a line is longer than {MAX_LINE:,} characters; expected one point on each line")
            yield lines

    return chain.from_iterable(batches())


def plain_numbers(text: str) -> str:
    """Text whose values lie between spaces, with its decimal commas and its NaNs as Python reads them."""
    if any(sign in text for sign in (".#", ",#", "$", "(", "\N{INFINITY}")):
        text = NOT_FINITE.sub("nan", text)
    return DECIMAL_COMMA.sub(".", text) if "," in text else text


def parse_rows(lines: list[str]) -> np.ndarray:
    """Rows of a format that asks for spaces between values. Commas mark decimals if spaces alone divide the values."""
    try:
        return np.loadtxt(lines, comments=None, ndmin=2)
    except ValueError:
        text = "".join(lines)
    words = lines[0].split()
    if len(words) == 1 or any(word.endswith(",") for word in words):
        text = text.replace(",", " ")
    return np.loadtxt(plain_numbers(text).splitlines(), ndmin=2)
