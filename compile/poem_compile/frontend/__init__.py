"""The importer: an ONNX model in, the row graph of `poem_compile.ir.graph` out.

It walks the nodes once. One whose inputs are known is evaluated (`folding`). Any other goes to its handler, which
describes the result as a row-graph value with a map of its axes (`tensors`), emitting nodes through the `writer`.
"""

import json
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.frontend import arithmetic, boundary, geometry, movement, products, reductions  # noqa: F401
from poem_compile.frontend.calls import HANDLERS, OnnxCall
from poem_compile.frontend.folding import fold
from poem_compile.frontend.reading import OLDEST_OPSET, layer_name, read_model
from poem_compile.frontend.tensors import Operand, Tensor, Unsupported, lift
from poem_compile.frontend.writer import GraphWriter
from poem_compile.ir import graph as rows
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Description
from poem_runtime.format.layout import Layout

__all__ = ["Imported", "import_onnx"]

DESCRIPTION_KEY = "poem.description"


@dataclass(frozen=True)
class Imported:
    graph: ir.Graph
    input_layout: Layout
    output_layout: Layout
    description: Description | None
    categories: int | None  # how many there are, if the graph takes a one-hot vector
    model: ir.Model  # the ONNX model, with functions inlined and only the chosen output
    tensors: dict[ir.Value, Tensor]  # where each of its computed tensors stands in the row graph


def import_onnx(source: str | os.PathLike[str] | onnx.ModelProto, output: str | None = None) -> Imported:
    """`output` names the output to compile, where the graph has several."""
    try:
        return _import(read_model(source, output))
    except Unsupported as error:
        origin = "the ONNX model" if isinstance(source, onnx.ModelProto) else os.fspath(source)
        raise PoemError(f"{origin}: {' '.join(str(error).split())}") from error


def _import(model: ir.Model) -> Imported:
    inputs = [value for value in model.graph.inputs if value.const_value is None]
    if len(inputs) not in (1, 2):
        names = ", ".join(repr(value.name) for value in inputs) or "none"
        raise Unsupported(f"its inputs are {names}; expected the points, and perhaps the category")
    # With fixed sizes such as (1, 3, 1024), only the nodes can tell the points from the channels.
    failures = []
    for layout, channels in boundary.possible_layouts(inputs[0]):
        walk = _Walk(model, inputs, layout, channels)
        try:
            try:
                return walk.run()
            except reductions.PointCountImplied as implied:
                walk = _Walk(model, inputs, replace(layout, points=implied.points), channels)
                return walk.run()
        except Unsupported as error:
            failures.append((len(walk.results), error))
    raise max(failures, key=lambda failure: failure[0])[1]


class _Walk:
    """One attempt at the model, under one reading of its input's axes."""

    def __init__(self, model: ir.Model, inputs: list[ir.Value], layout: Layout, channels: int) -> None:
        self.model, self.inputs, self.layout = model, inputs, layout
        tables = [rows.table("points", (rows.POINTS,), channels), rows.table("category", rows.CLOUD, 1)]
        self.build = GraphWriter(tables[: len(inputs)])
        self.results: dict[ir.Value, Tensor | NDArray[Any]] = {}

    def run(self) -> Imported:
        points, *category = self.inputs
        batch = boundary.batch_factors(points, self.layout)
        self.results[points] = boundary.points_tensor(self.build.inputs[0], self.layout, batch)
        depth = 1
        if category:
            self.build.name = "category"
            self.results[category[0]] = boundary.category_tensor(self.build, category[0], batch)
            depth = boundary.one_hot_depth(category[0])
        result = self._outputs_of(self.model.graph)[0]
        output, output_layout = boundary.output_of(self.build, lift(result), self.layout)
        tensors = {value: result for value, result in self.results.items() if isinstance(result, Tensor)}
        graph, categories = self.build.finish(output), depth if depth > 1 else None
        return Imported(graph, self.layout, output_layout, _description(self.model), categories, self.model, tensors)

    def _outputs_of(self, graph: ir.Graph) -> list[Tensor | NDArray[Any]]:
        for node in graph:
            try:
                self.results.update(zip(node.outputs, map(_known_if_constant, self._results_of(node)), strict=False))
            except Unsupported as error:
                raise Unsupported(f"{_called(node)} is not supported: {error}") from error
            except (ValueError, TypeError, IndexError, ZeroDivisionError, MemoryError) as error:
                raise Unsupported(f"{_called(node)} is malformed: {error}") from error
        return [self._operand(value) for value in graph.outputs]

    def _results_of(self, node: ir.Node) -> list[Any]:
        inputs = [None if value is None else self._operand(value) for value in node.inputs]
        call = OnnxCall(node, inputs, self.model.opset_imports.get("", OLDEST_OPSET))
        if (node.domain, node.op_type) == ("", "If"):
            return self._outputs_of(call.attribute("then_branch" if call.known(0, "condition") else "else_branch"))
        if (folded := fold(call)) is not None:
            return folded
        handler = HANDLERS.get((node.domain, node.op_type))
        if handler is None:
            raise Unsupported("no kernel computes this operator")
        self.build.name, self.build.source = layer_name(node), node.outputs[0].name or ""
        results = handler(self.build, call)
        return results if isinstance(results, list) else [results]

    def _operand(self, value: ir.Value) -> Tensor | NDArray[Any]:
        if value in self.results:
            return self.results[value]
        if value.const_value is not None:
            return value.const_value.numpy()
        node = value.producer()
        origin = "no node computes" if node is None else f"is an extra output of {_called(node)}"
        raise Unsupported(f"it needs {value.name!r}, which {origin}")


def _known_if_constant(result: Operand) -> Tensor | NDArray[Any]:
    if not isinstance(result, Tensor):
        return np.asarray(result)
    if not result.is_constant or any(result.outer):
        return result
    return result.constant_values().astype({"real": np.float32, "whole": np.int64, "truth": bool}[result.kind])


def _called(node: ir.Node) -> str:
    name, layer = node.name or node.outputs[0].name, layer_name(node)
    place = f" in {layer}" if node.name and layer not in node.name else ""
    return f"node {name!r} ({f'{node.domain}.{node.op_type}'.lstrip('.')}{place})"


def _description(model: ir.Model) -> Description | None:
    text = model.metadata_props.get(DESCRIPTION_KEY)
    try:
        return None if text is None else Description.from_json(json.loads(text))
    except (ValueError, TypeError, KeyError) as error:
        raise Unsupported(f"its {DESCRIPTION_KEY} metadata is damaged: {error}") from error
