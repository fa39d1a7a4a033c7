"""One pass over the nodes of an ONNX model, under one reading of its input's axes."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.frontend import boundary, elements
from poem_compile.frontend.calls import HANDLERS, IDIOMS, OnnxCall
from poem_compile.frontend.folding import fold
from poem_compile.frontend.naming import described, layer_name
from poem_compile.frontend.tensors import Deferred, Operand, Tensor, Unsupported, lift
from poem_compile.frontend.writer import GraphWriter
from poem_compile.ir import graph as rows
from poem_runtime.format.layout import Layout

Result = Tensor | NDArray[Any]
# What may be done to a deferred tensor without knowing its meaning.
MEASURES = ("Shape", "Size", "Identity")
MOVES = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice")


class Walk:
    def __init__(self, model: ir.Model, inputs: list[ir.Value], layout: Layout, channels: int) -> None:
        self.model, self.inputs, self.layout = model, inputs, layout
        tables = [rows.table("points", (rows.POINTS,), channels), rows.table("category", rows.CLOUD, 1)]
        self.build = GraphWriter(tables[: len(inputs)])
        self.results: dict[ir.Value, Result] = {}
        self._types = {value: value.dtype for value in inputs}

    def run(self) -> Tensor:
        """The model's output."""
        points, *category = self.inputs
        batch = boundary.batch_factors(points, self.layout)
        self.results[points] = boundary.points_tensor(self.build.inputs[0], self.layout, batch)
        if category:
            self.build.name = "category"
            self.results[category[0]] = boundary.category_tensor(self.build, category[0], batch)
        output = lift(self._outputs_of(self.model.graph)[0])
        if isinstance(output.value, Deferred):
            raise output.value.refusal
        return output

    def _outputs_of(self, graph: ir.Graph) -> list[Result]:
        for node in graph:
            try:
                self.results.update(zip(node.outputs, self._results_of(node), strict=False))
            except Unsupported as error:
                raise error.at(described(node)) from None
            except (ValueError, TypeError, IndexError, ZeroDivisionError, MemoryError) as error:
                raise Unsupported(f"{described(node)} is malformed: {error}", placed=True) from error
        return [self._operand(value) for value in graph.outputs]

    def _results_of(self, node: ir.Node) -> list[Result]:
        inputs = [None if value is None else self._operand(value) for value in node.inputs]
        types = elements.result_types(node, [None if value is None else self._type_of(value) for value in node.inputs])
        call = OnnxCall(node, inputs, self.model.opset_imports[""], types[0])
        if (node.domain, node.op_type) == ("", "If"):
            branch = call.attribute("then_branch" if call.known(0, "condition") else "else_branch")
            results = self._outputs_of(branch)
            self._types.update(zip(node.outputs, map(self._type_of, branch.outputs), strict=True))
            return results
        if (folded := fold(call)) is not None:
            return list(folded)
        self.build.name, self.build.source = layer_name(node), node.outputs[-1].name or ""
        self._types.update(zip(node.outputs, types, strict=True))
        handled = self._handled(call)
        return [
            self._typed(call, result, dtype)
            for result, dtype in zip(handled if isinstance(handled, list) else [handled], types, strict=False)
        ]

    def _handled(self, call: OnnxCall) -> Operand | list[Tensor]:
        """What the node's handler gives or, where that refuses, what the first idiom that fits gives."""
        node = call.node
        try:
            for value in (operand.value for operand in call.inputs if isinstance(operand, Tensor)):
                if isinstance(value, Deferred) and node.op_type not in (
                    MEASURES + (MOVES if value.movable else value.readers)
                ):
                    raise value.refusal
            if (handler := HANDLERS.get((node.domain, node.op_type))) is None:
                raise Unsupported("no kernel computes this operator")
            return handler(self.build, call)
        except Unsupported as error:
            self.build.refusal = error.at(described(node))
            for idiom in IDIOMS.get(node.op_type, []) if node.domain == "" else []:
                if (result := idiom(self.build, call)) is not None:
                    return result
            if error.placed:
                raise Unsupported(f"{error}. Its result goes to {described(node)}", placed=True) from None
            raise

    def _typed(self, call: OnnxCall, result: Operand, dtype: ir.DataType) -> Result:
        if not isinstance(result, Tensor):
            return np.asarray(result)
        if dtype.is_integer() and result.value.dtype != rows.INDEX and not result.is_deferred:
            elements.check_exact(call.node.op_type, dtype, self.build.bounds(result.value))
        if result.is_constant and not any(result.outer):
            return result.constant_values().astype(dtype.numpy())
        return replace(result, kind=elements.kind_of(dtype))

    def _type_of(self, value: ir.Value) -> ir.DataType | None:
        operand = self._operand(value)
        if isinstance(operand, Tensor):
            return self._types[value]
        return ir.DataType.INT64 if operand.dtype == object else ir.DataType.from_numpy(operand.dtype)

    def _operand(self, value: ir.Value) -> Result:
        if value in self.results:
            return self.results[value]
        if value.const_value is not None:
            return value.const_value.numpy()
        node = value.producer()
        origin = "no node computes" if node is None else f"is an extra output of {described(node)}"
        raise Unsupported(f"it needs {value.name!r}, which {origin}")
