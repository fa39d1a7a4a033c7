"""What the record of an operator holds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.ir.types import Rows, Type

Array = NDArray[Any]
Self = TypeVar("Self", bound="Operator")

RECORD = "operator"  # the one attribute of a node, which holds its operator's record


class Extent(NamedTuple):
    """A layer's size, as reports give it."""

    inputs: int
    outputs: int
    work: Rows  # the factors of its multiply-adds
    parameters: int = 0  # real numbers among its attributes, other than a product's weights


@dataclass(frozen=True, eq=False)
class Operator(ABC):
    """A subclass is an operator, and its fields are that operator's attributes.

    Its `type_rule` and `meaning` name their operands, and so fix how many there are.
    """

    # "product", "transform" or "geometry" for an operator that reports list as a layer.
    layer_kind: ClassVar[str] = ""
    # The positions of the operands of which one row of the result may need every row.
    reads_whole: ClassVar[tuple[int, ...]] = ()

    @abstractmethod
    def type_rule(self, *operands: Any, **unused: Any) -> Type:
        """The result's type. It raises GraphError for operands or attributes that do not fit."""

    @abstractmethod
    def meaning(self, *operands: Any, **unused: Any) -> Array:
        """The result for one cloud, in NumPy. The caller rounds it to the result's type."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def domain(self, result: Type, operands: Sequence[Type]) -> Rows:
        """The rows that the work goes through, and that threads can share. Edges go with their centres."""
        return result.rows[:1]

    def extent(self, result: Type, operands: Sequence[Type]) -> Extent:
        inputs = operands[0].channels
        return Extent(inputs, result.channels, (*result.rows, inputs, result.channels))

    def rounding(self, operands: Sequence[Array]) -> Array | float:
        """Where kernels may sum in another order than `meaning` does: the sum of the terms' sizes, with a sign."""
        return 0

    @classmethod
    def of(cls: type[Self], node: ir.Node) -> Self:
        """The record of a node that is known to be this operator."""
        record = node.attributes[RECORD].value
        assert isinstance(record, cls), f"{node.op_type} is not {cls.__name__}"
        return record


def aligned(operands: Sequence[Array]) -> list[Array]:
    """The operands, shaped so that NumPy broadcasts a centre's row to its edges."""
    has_edges = any(operand.ndim == 3 for operand in operands)
    return [operand[:, None] if has_edges and operand.ndim == 2 else operand for operand in operands]
