"""The source model in ONNX Runtime, opened up so that its inner tensors can be read and overridden."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper

from poem_compile.frontend import Imported
from poem_compile.frontend.arithmetic import QONNX
from poem_compile.frontend.boundary import fixed_sizes, one_hot_depth
from poem_compile.frontend.tensors import POINT_COUNT, Tensor
from poem_compile.ir import graph as rows
from poem_compile.ir.operators import Cells
from poem_compile.verify.twin import open_session
from poem_runtime.errors import PoemError

Values = NDArray[Any]  # (rows, neighbours, channels), with length 1 where the value has no such axis

_QUANT = """<signed: int = 1, narrow: int = 0, rounding_mode> (x, scale, shift, bits) => (y) {
    zero = Constant<value_float = 0.0>()  one = Constant<value_float = 1.0>()  two = Constant<value_float = 2.0>()
    s = Constant<value_int: int = @signed>()  is_signed = Cast<to = 1>(s)
    n = Constant<value_int: int = @narrow>()  is_narrow = Cast<to = 1>(n)
    size_bits = Sub(bits, is_signed)  span = Pow(two, size_bits)
    lowest = Sub(is_narrow, span)  low = Mul(lowest, is_signed)
    is_unsigned = Sub(one, is_signed)  lost = Mul(is_narrow, is_unsigned)  highest = Sub(span, one)
    high = Sub(highest, lost)
    scaled = Div(x, scale)  shifted = Add(scaled, shift)  above = Max(shifted, low)  inside = Min(above, high)
    rounded = Round(inside)
    minus = Neg(one)  positive = GreaterOrEqual(shifted, zero)  sign = Where(positive, one, minus)
    is_bipolar = Equal(size_bits, zero)  level = Where(is_bipolar, sign, rounded)
    centred = Sub(level, shift)  y = Mul(centred, scale)
}"""
# ONNX Runtime does not know QONNX's operators.
QONNX_BODIES = {
    "Quant": _QUANT,
    "IntQuant": _QUANT,
    "BipolarQuant": """(x, scale) => (y) {
        zero = Constant<value_float = 0.0>()  positive = GreaterOrEqual(x, zero)
        negated = Neg(scale)  y = Where(positive, scale, negated)
    }""",
}


class SteeredModel:
    """Runs the model on one cloud, with given values in place of parts of the `steered` tensors.

    Afterwards `table` gives what the model itself computed for any of the `watched` row-graph values.
    """

    def __init__(self, imported: Imported, steered: Iterable[ir.Value], watched: Iterable[ir.Value]) -> None:
        self._imported = imported
        self._origins: dict[ir.Value, ir.Value] = {}
        visible = [value for value in imported.tensors if value.graph is imported.model.graph]
        for value in sorted(visible, key=lambda value: imported.tensors[value].uses_each_channel_once, reverse=True):
            self._origins.setdefault(imported.tensors[value].value, value)
        self._steered = list(steered)
        self._grids = {Cells.of(node).cells: node.outputs[0] for node in imported.graph if node.op_type == "Cells"}
        self._cell_counts: dict[str, int] = {}
        watched = [*watched, *self._grids.values()]
        self._read = list(dict.fromkeys(origin for value in watched for origin in self._needed_for(value)))
        self._results: dict[ir.Value, NDArray[Any]] = {}
        self._given: dict[ir.Value, Values] = {}
        self._points = 0
        opened = self._opened()
        try:
            self._session = open_session(opened, optimised=False)
        except ImportError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise PoemError(f"ONNX Runtime cannot load the model: {' '.join(str(error).split())}") from error

    def run(self, cloud: NDArray[np.float32], category: int, given: dict[ir.Value, Values]) -> NDArray[Any]:
        """The first cloud of the output, flat. NaN in a given table leaves that entry to the model."""
        self._points, self._given = len(cloud), given
        feeds = self._inputs(cloud, category)
        for value in self._steered:
            tensor = self._imported.tensors[value]
            array = given[value].reshape(-1)[self._positions(tensor)]
            feeds[f"{value.name}/known"] = ~np.isnan(array)
            feeds[f"{value.name}/given"] = np.nan_to_num(array).astype(self._dtype(value))
        output, *arrays = self._session.run(None, feeds)
        self._results = dict(zip(self._read, arrays, strict=True))
        return np.asarray(output).reshape(self._batch, -1)[0]

    def run_freely(self, cloud: NDArray[np.float32]) -> NDArray[Any] | None:
        """The model's whole output with nothing steered, or None if it cannot take a cloud of this size."""
        try:
            return np.asarray(self._unsteered(cloud, 0)[0])
        except Exception:  # as above
            return None

    def count_cells(self, cloud: NDArray[np.float32], category: int) -> None:
        """Call it before `shape_of` and `run`, for each cloud."""
        if self._grids:
            results = dict(zip(self._read, self._unsteered(cloud, category)[1:], strict=True))
            self._cell_counts = {name: int(results[self._origins[x]].max()) + 1 for name, x in self._grids.items()}

    def _unsteered(self, cloud: NDArray[np.float32], category: int) -> list[NDArray[Any]]:
        feeds = self._inputs(cloud, category)
        for value in self._steered:
            feeds[f"{value.name}/known"] = np.zeros((), bool)
            feeds[f"{value.name}/given"] = np.zeros((), self._dtype(value))
        return self._session.run(None, feeds)

    def shape_of(self, value: ir.Value, points: int) -> tuple[int, int, int]:
        named = self._cell_counts | {rows.POINTS: points}
        count, neighbours, *_ = (*(named[size] if isinstance(size, str) else size for size in rows.rows_of(value)), 1)
        return count, neighbours, rows.channels_of(value)

    def table(self, value: ir.Value) -> Values:
        if (known := rows.constant_of(value)) is not None:
            return known[None, None]
        if origin := self._origins.get(value):
            table = np.zeros(self.shape_of(value, self._points), np.float32)
            table.reshape(-1)[self._positions(self._imported.tensors[origin])] = self._results[origin]
            return table
        node = value.producer()
        assert node is not None
        inputs = [self.table(operand) for operand in node.inputs if operand is not None]
        return rows.operator_of(node).meaning(*inputs)

    def used(self, index: ir.Value) -> Values:
        """The index that later layers were fed."""
        origin = self._origins[index]
        return self._given[origin] if origin in self._given else self.table(index)

    def _needed_for(self, value: ir.Value) -> list[ir.Value]:
        """The ONNX tensors that a value is read from. Steps that the importer added have none of their own."""
        if value in self._origins:
            return [self._origins[value]]
        node = value.producer()
        return [origin for operand in node.inputs if operand for origin in self._needed_for(operand)] if node else []

    def _positions(self, tensor: Tensor) -> NDArray[np.intp]:
        """For each entry of the ONNX tensor, its place in the flattened table."""
        _, neighbours, channels = self.shape_of(tensor.value, self._points)
        strides = {"rows": neighbours * channels, "neighbours": channels}
        positions = tensor.channels
        for axis, factors in enumerate(tensor.outer):
            for factor in reversed(factors):
                size = factor.size
                if not isinstance(size, int):
                    named = {symbol: self._cell_counts.get(symbol.name, 1) for symbol in size.free_symbols}
                    size = int(size.subs(named | {POINT_COUNT: self._points}))
                steps = np.arange(size).reshape(-1, *[1] * (tensor.ndim - axis)) * strides.get(factor.role, 0)
                before, after = positions.shape[:axis], positions.shape[axis + 1 :]
                positions = (np.expand_dims(positions, axis) + steps).reshape(*before, -1, *after)
        return positions

    def _dtype(self, value: ir.Value) -> np.dtype[Any]:
        usual = np.float32 if self._imported.tensors[value].kind == "real" else np.int64
        return np.dtype(usual if value.dtype is None else value.dtype.numpy())

    @property
    def _declared(self) -> list[ir.Value]:
        return [value for value in self._imported.model.graph.inputs if value.const_value is None]

    @property
    def _batch(self) -> int:
        return 1 if self._imported.input_layout.batch == "none" else fixed_sizes(self._declared[0])[0] or 1

    def _inputs(self, cloud: NDArray[np.float32], category: int) -> dict[str, NDArray[Any]]:
        """A graph with a fixed batch gets copies of the cloud."""
        points, *others = self._declared
        feeds = {str(points.name): self._imported.input_layout.from_rows(np.stack([cloud] * self._batch), True)}
        for declared in others:
            assert declared.dtype is not None
            depth, sizes = one_hot_depth(declared), fixed_sizes(declared)
            entries = np.tile(np.arange(depth) == category if depth > 1 else category, self._batch)
            shape = [self._batch, *(size or 1 for size in sizes[1:])][: len(sizes)]
            feeds[str(declared.name)] = entries.reshape(shape).astype(declared.dtype.numpy())
        return feeds

    def _opened(self) -> onnx.ModelProto:
        model = ir.to_proto(self._imported.model)
        graph, steered = model.graph, {str(value.name): value for value in self._steered}
        nodes = []
        for node in graph.node:
            nodes.append(node)
            for place, name in [(place, name) for place, name in enumerate(node.output) if name in steered]:
                node.output[place] = f"{name}/own"
                nodes.append(helper.make_node("Where", [f"{name}/known", f"{name}/given", f"{name}/own"], [name]))
                for part, dtype in (("known", np.dtype(bool)), ("given", self._dtype(steered[name]))):
                    element = helper.np_dtype_to_tensor_dtype(dtype)
                    graph.input.append(helper.make_tensor_value_info(f"{name}/{part}", element, None))
        for name in (str(value.name) for value in self._read):
            nodes.append(helper.make_node("Identity", [f"{name}/own" if name in steered else name], [f"{name}/read"]))
            graph.output.append(helper.make_empty_tensor_value_info(f"{name}/read"))
        opened = helper.make_graph(nodes, "steered", graph.input, graph.output, graph.initializer)
        graph.CopyFrom(opened)
        _define_qonnx_operators(model, self._imported.model.opset_imports[""])
        return model


def _define_qonnx_operators(model: onnx.ModelProto, opset: int) -> None:
    for domain, op in {(node.domain, node.op_type) for node in model.graph.node if node.domain in QONNX}:
        header = f'<domain: "{domain}", opset_import: ["": {opset}]>'
        model.functions.append(onnx.parser.parse_function(f"{header} {op} {QONNX_BODIES[op]}"))
        model.ir_version = max(model.ir_version, 9)  # the first with default attributes in functions
        if all(entry.domain != domain for entry in model.opset_import):
            model.opset_import.append(helper.make_opsetid(domain, 1))
