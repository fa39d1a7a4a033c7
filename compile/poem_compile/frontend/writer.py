"""Writes row-graph nodes for operations on tensors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from poem_compile.frontend.knowledge import COMPARISONS, DEFINITIONS, Bounds, bounds_of_constant, bounds_of_node
from poem_compile.frontend.signs import SignRecogniser
from poem_compile.frontend.tensors import (
    POINT_COUNT,
    Deferred,
    Kind,
    Operand,
    Size,
    Tensor,
    Unsupported,
    aligned,
    along_channels,
    lift,
    numbered,
    quotient,
)
from poem_compile.ir import graph as rows
from poem_compile.ir.operators import Operator

MOST_CATEGORIES = 1 << 16


class GraphWriter:
    def __init__(self, inputs: Sequence[ir.Value]) -> None:
        self.inputs = inputs
        self.name = ""  # of the layer being imported
        self.source = ""  # the ONNX tensor being computed
        self.refusal = Unsupported("")  # why the current node's handler refused it, while idioms are tried
        self.categories: int | None = None  # how many the graph can take, where it shows that
        self.implied_points: int | None = None  # the span of a window that slides over any number of points
        self.grids: dict[tuple[ir.Value, tuple[float, ...]], ir.Value] = {}  # each Cells, by its rows and scales
        self._bounds = {category: Bounds(0, MOST_CATEGORIES - 1, True) for category in inputs[1:]}
        self.signs = SignRecogniser(self._emit_elementwise)
        self._nodes: list[ir.Node] = []
        self._layer_names: Counter[str] = Counter()
        self._taken: dict[tuple[ir.Value, bytes], ir.Value] = {}

    def emit(
        self,
        op: str,
        inputs: Sequence[ir.Value],
        shape: rows.Rows,
        width: int,
        dtype: ir.DataType = rows.REAL,
        **given: Any,
    ) -> ir.Value:
        data = inputs[:1] if op == "Group" else inputs
        if any(value.dtype == rows.INDEX for value in data):
            raise Unsupported("it computes with the indices of a neighbour search, which may only select rows")
        given |= {"source": self.source} if op == "Sign" or dtype == rows.INDEX else {}
        given |= {"count": shape[-1]} if dtype == rows.INDEX else {}
        return self._append(rows.make(op, inputs, shape, width, self.name, dtype, **given))

    def add(self, operator: Operator, inputs: Sequence[ir.Value]) -> ir.Value:
        """`emit` for an operator's record. It raises GraphError for operands that do not fit."""
        return self._append(rows.node_of(operator, inputs, self.name))

    def _append(self, node: ir.Node) -> ir.Value:
        self._nodes.append(node)
        self._bounds[node.outputs[0]] = bounds_of_node(node, [self.bounds(value) for value in rows.inputs_of(node)])
        return node.outputs[0]

    def bounds(self, value: ir.Value) -> Bounds:
        known = rows.constant_of(value)
        return self._bounds.get(value, Bounds()) if known is None else bounds_of_constant(known)

    def bounded(self, tensor: Tensor, bounds: Bounds) -> Tensor:
        """The tensor, noting tighter bounds on its value than its steps show."""
        self._bounds[tensor.value] = bounds
        return tensor

    def deferred(self, meaning: object, movable: bool = True) -> Deferred:
        return Deferred(meaning, self.refusal, movable)

    def sliding(self) -> Unsupported:
        """The refusal for a graph that keeps several windows of a pool over any number of points."""
        span, self.implied_points = self.implied_points, None
        return Unsupported(
            f"it takes windows of {span} from any number of points, which leaves some points out; "
            "use one global pool, or export with a fixed point count"
        )

    def name_source(self, index: ir.Value) -> None:
        """Note that the ONNX tensor being computed is this index, which an earlier node may have needed first."""
        search = index.producer()
        assert search is not None
        search.attributes["source"] = ir.AttrString("source", self.source)

    def begin_layer(self) -> None:
        """Make the current name unique, since reports list products and geometry steps by name."""
        self._layer_names[self.name] += 1
        if (count := self._layer_names[self.name]) > 1:
            self.name = f"{self.name}_{count}"

    def take(self, value: ir.Value, channels: ArrayLike) -> ir.Value:
        wanted = np.asarray(channels, np.int64).reshape(-1)
        if np.array_equal(wanted, np.arange(rows.channels_of(value))):
            return value
        if (known := rows.constant_of(value)) is not None:
            return rows.constant(known[wanted])
        key = (value, wanted.tobytes())
        if key not in self._taken:
            self._taken[key] = self.emit("Take", [value], rows.rows_of(value), wanted.size, channels=wanted)
        return self._taken[key]

    def in_order(self, tensor: Tensor) -> Tensor:
        """The tensor on a value that holds exactly its channels, in row-major order."""
        return replace(tensor, value=self.take(tensor.value, tensor.channels), channels=numbered(tensor.channels.shape))

    def apply(self, op: str, *operands: Operand) -> Tensor:
        """An elementwise operator of the row graph, or ONNX's Sign, with ONNX's broadcasting."""
        outer, tensors = aligned(operands)
        shape = np.broadcast_shapes(*(tensor.channels.shape for tensor in tensors))
        # The result keeps an operand's order of channels where it can, which saves that operand a Take.
        whole = (t for t in tensors if not t.is_constant and t.channels.shape == shape and t.uses_each_channel_once)
        channels = next((tensor.channels for tensor in whole), numbered(shape))
        positions = np.argsort(channels, axis=None, kind="stable")
        values = []
        for tensor in tensors:
            wanted = np.broadcast_to(tensor.channels, shape).reshape(-1)[positions]
            values.append(self.take(tensor.value, wanted[:1] if (wanted == wanted[:1]).all() else wanted))
        if all(tensor.is_constant for tensor in tensors):
            with np.errstate(all="ignore"):
                value = rows.constant(DEFINITIONS[op](*map(rows.constant_of, values)))
        else:
            value = self.signs.elementwise(op, values)
        kinds = {tensor.kind for tensor in (tensors[1:] if op == "Where" else tensors)}
        kind: Kind = "truth" if op in COMPARISONS else kinds.pop() if len(kinds) == 1 else "real"
        return Tensor(value, outer, channels if rows.channels_of(value) > 1 else np.zeros(shape, np.intp), kind)

    def join(self, values: Sequence[ir.Value]) -> ir.Value:
        if len(values) == 1:
            return values[0]
        known = [row for row in map(rows.constant_of, values) if row is not None]
        if len(known) == len(values):
            return rows.constant(np.concatenate(known))
        return self.emit("Concat", values, rows.widest_rows(values), sum(map(rows.channels_of, values)))

    def concatenate(self, operands: Sequence[Operand], axis: int) -> Tensor:
        parts = [along_channels(lift(part), axis, "concatenates") for part in operands if 0 not in lift(part).shape]
        outer, tensors = aligned(parts, apart=axis % parts[0].ndim)
        tensors = [self.in_order(tensor) for tensor in tensors]
        starts = np.cumsum([0, *(tensor.channels.size for tensor in tensors[:-1])])
        channels = np.concatenate([part.channels + start for part, start in zip(tensors, starts, strict=True)], axis)
        return Tensor(self.join([tensor.value for tensor in tensors]), outer, channels, tensors[0].kind)

    def count(self, size: Size) -> Operand:
        """A size as a number to compute with."""
        if isinstance(size, int):
            return float(size)
        if size.free_symbols != {POINT_COUNT}:
            raise Unsupported(f"it computes with the size {size}, so a cloud's answer would depend on its batch")
        start = size.subs(POINT_COUNT, 0)
        if not isinstance(times := quotient(size - start, POINT_COUNT), int):
            raise Unsupported(f"it computes with the size {size}; export it with a fixed point count")
        x = self.take(self.inputs[0], [0])
        total = self.emit("Pool", [self._emit_elementwise("Equal", [x, x])], rows.CLOUD, 1, how="sum")
        points = Tensor(total, (), numbered(()))
        points = points if times == 1 else self.apply("Mul", points, float(times))
        return self.apply("Add", points, float(start)) if start else points

    def finish(self, output: ir.Value) -> ir.Graph:
        """The graph of the nodes that the output needs."""
        needed = []
        for node in reversed(self._nodes):
            if node.outputs[0] is output or node.outputs[0].uses():
                needed.append(node)
            else:
                for position in range(len(node.inputs)):
                    node.replace_input_with(position, None)
        return ir.Graph(self.inputs, [output], nodes=needed[::-1], opset_imports={rows.DOMAIN: 1}, name="rows")

    def _emit_elementwise(self, op: str, operands: Sequence[ir.Value], **given: Any) -> ir.Value:
        return self.emit(op, operands, rows.widest_rows(operands), max(map(rows.channels_of, operands)), **given)
