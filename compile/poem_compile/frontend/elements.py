"""ONNX's element types. Kernels compute in float32, so whole numbers are accepted only where that is exact."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from poem_compile.frontend.knowledge import EXACT_WHOLE, Bounds
from poem_compile.frontend.tensors import Kind, Unsupported

TRUTHS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "IsNaN", "IsInf")
POSITIONS: tuple[str, ...] = (
    "ArgMax",
    "ArgMin",
    "Shape",
    "Size",
    "FarthestPoints",
    "FarthestOfFirst",
    "BallQuery",
    "Nearest",
)
POSITIONS += ("Cells", "CellCount", "GridNeighbours")
TYPED_BY_INPUT = {"Where": 1, "CastLike": 1, "OneHot": 2, "DequantizeLinear": 1}
# On whole numbers, these can leave the range that float32 or the type itself holds, or need their operands exact.
ARITHMETIC: tuple[str, ...] = (
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Mod",
    "Neg",
    "Abs",
    "Pow",
    "MatMul",
    "Einsum",
    "CumSum",
    "ScatterElements",
)
ARITHMETIC += ("ReduceSum", "ReduceMean", "ReduceL1", "ReduceSumSquare", "ReduceProd", "Cast", "CastLike")


def kind_of(dtype: ir.DataType) -> Kind:
    return "truth" if dtype == ir.DataType.BOOL else "whole" if dtype.is_integer() else "real"


def result_types(node: ir.Node, inputs: Sequence[ir.DataType | None]) -> list[ir.DataType]:
    """The element type of each output, for the operators that have handlers."""
    op, attributes = node.op_type, node.attributes
    found: ir.DataType | None
    if op == "Cast":
        found = ir.DataType(attributes.get_int("to", 0))
    elif op == "QuantizeLinear":
        declared = ir.DataType(attributes.get_int("output_dtype", 0) or ir.DataType.UINT8)
        found = next(iter(inputs[2:]), None) or declared
    elif op == "ConstantOfShape":
        found = attributes["value"].as_tensor().dtype if "value" in attributes else ir.DataType.FLOAT
    elif op in TRUTHS or op in POSITIONS:
        found = ir.DataType.BOOL if op in TRUTHS else ir.DataType.INT64
    else:
        found = next(iter(inputs[TYPED_BY_INPUT.get(op, 0) :]), None)
    types = [found or ir.DataType.FLOAT] * len(node.outputs)
    return [types[0], ir.DataType.INT64] if op == "TopK" else types


def check_exact(op: str, dtype: ir.DataType, bounds: Bounds) -> None:
    """Refuse a whole-number result that ONNX would round, wrap, or hold more exactly than float32 does."""
    name, limits = dtype.name.lower(), np.iinfo(dtype.numpy())
    if not bounds.whole:
        raise Unsupported(f"it rounds its result to {name}; cast its operands to float first")
    if op not in ARITHMETIC or (op.startswith("Cast") and limits.bits == 64 and limits.min):
        return
    low, high = (limits.min, limits.max) if op.startswith("Cast") else (-EXACT_WHOLE, EXACT_WHOLE)
    low, high = max(low, limits.min), min(high, limits.max)
    # A real that is cast to int32 has no defined value past that range, so there is none to disagree with.
    if not bounds.within(low, high) and not (op.startswith("Cast") and dtype == ir.DataType.INT32):
        raise Unsupported(
            f"its {name} result may lie outside {low:,} to {high:,}, where kernels are exact; clip its operands first"
        )
