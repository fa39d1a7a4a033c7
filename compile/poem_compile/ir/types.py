"""The type of a value in the row graph: what its entries are, what its rows stand for, and its width."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

POINTS = "points"

Rows = tuple[int | str, ...]
CLOUD: Rows = (1,)

REAL = ir.DataType.FLOAT
INDEX = ir.DataType.INT32
BITS = ir.DataType.BOOL
COUNTS = (ir.DataType.UINT8, ir.DataType.UINT16)
ELEMENT_NAMES = {REAL: "real", INDEX: "index", BITS: "bits", COUNTS[0]: "count8", COUNTS[1]: "count16"}
MOST_COUNT = 65_534


class GraphError(Exception):
    """A graph breaks a rule of its operators. That is a fault of the code that wrote it, and never of the user."""


class Type(NamedTuple):
    element: ir.DataType
    rows: Rows
    channels: int

    def __str__(self) -> str:
        return f"{ELEMENT_NAMES[self.element]}[{', '.join(map(str, (*self.rows, self.channels)))}]"

    @property
    def is_edges(self) -> bool:
        return len(self.rows) == 2


def counts_up_to(most: int) -> ir.DataType:
    """The narrowest type that leaves one value free, for a threshold that no count reaches."""
    return next(element for element in COUNTS if most + 1 < 1 << element.bitwidth)


def widest(candidates: Iterable[Rows]) -> Rows:
    return max(candidates, key=lambda rows: (len(rows), rows != CLOUD))


def require(holds: object, rule: str) -> None:
    if not holds:
        raise GraphError(rule)


def require_elements(operands: Iterable[Type], *allowed: ir.DataType) -> None:
    for operand in operands:
        if operand.element not in allowed:
            raise GraphError(f"it takes {' or '.join(ELEMENT_NAMES[one] for one in allowed)}, not {operand}")


def broadcast_rows(*operands: Type) -> Rows:
    """The cloud's row goes with any rows, and a centre's row with that centre's edges."""
    rows = widest(operand.rows for operand in operands)
    require(all(operand.rows in (rows, rows[:1], CLOUD) for operand in operands), "its operands' rows do not broadcast")
    return rows


def broadcast_channels(*operands: Type) -> int:
    channels = max(operand.channels for operand in operands)
    require(all(operand.channels in (1, channels) for operand in operands), "its operands' channels do not broadcast")
    return channels
