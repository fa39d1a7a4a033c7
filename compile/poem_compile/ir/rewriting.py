"""Applying local rewrite rules to a row graph."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from numpy.typing import ArrayLike

from poem_compile.ir.graph import REAL, Rows, attribute, channels_of, constant, make, rows_of, widest_rows

BITS = ir.DataType.BOOL
COUNTS = {"uint8": ir.DataType.UINT8, "uint16": ir.DataType.UINT16}


class Tape:
    """Collects the nodes that replace one node. They take its name."""

    def __init__(self, replaced: ir.Node) -> None:
        self.name = replaced.name or ""
        self.nodes: list[ir.Node] = []

    def add(
        self, op: str, inputs: Sequence[ir.Value], rows: Rows, width: int, dtype: Any = REAL, **given: Any
    ) -> ir.Value:
        self.nodes.append(make(op, inputs, rows, width, self.name, dtype, **given))
        return self.nodes[-1].outputs[0]

    def apply(self, op: str, *operands: ir.Value | ArrayLike, dtype: Any = REAL, **given: Any) -> ir.Value:
        """An operator whose operands broadcast."""
        inputs = [item if isinstance(item, ir.Value) else constant(item) for item in operands]
        return self.add(op, inputs, widest_rows(inputs), max(map(channels_of, inputs)), dtype, **given)

    def concat(self, parts: Sequence[ir.Value]) -> ir.Value:
        if len(parts) == 1:
            return parts[0]
        return self.add("Concat", parts, widest_rows(parts), sum(map(channels_of, parts)), parts[0].dtype)

    def group(self, source: ir.Value, index: ir.Value) -> ir.Value:
        return self.add("Group", [source, index], rows_of(index), channels_of(source), source.dtype)

    def pool(self, source: ir.Value, how: str) -> ir.Value:
        return self.add("Pool", [source], rows_of(source)[:-1] or (1,), channels_of(source), source.dtype, how=how)

    def like(
        self, node: ir.Node, inputs: Sequence[ir.Value], rows: Rows | None = None, width: int = 0, **changed: Any
    ) -> ir.Value:
        """The node again, on other inputs."""
        old = node.outputs[0]
        given = {name: attribute(node, name) for name in node.attributes} | changed
        value = self.add(node.op_type, inputs, rows or rows_of(old), width or channels_of(old), old.dtype, **given)
        self.nodes[-1].name = node.name
        self.nodes[-1].meta.update(node.meta)
        value.meta.update(old.meta)
        return value


Rule = Callable[[ir.Node, Tape], ir.Value | None]


def rewrite(graph: ir.Graph, *rules: Rule) -> None:
    """Offer every node to the rules until all decline. A rule returns the value that replaces the node's."""
    changed = True
    while changed:
        changed = False
        for node in graph:
            for rule in rules:
                tape = Tape(node)
                replacement = rule(node, tape)
                if replacement is None:
                    for abandoned in tape.nodes:
                        _detach(abandoned)
                    continue
                graph.insert_after(node, tape.nodes)
                node.outputs[0].replace_all_uses_with(replacement, replace_graph_outputs=True)
                for leftover in [node, *tape.nodes]:
                    remove_if_unused(leftover)
                changed = True
                break


def remove_if_unused(node: ir.Node) -> None:
    pending = [node]
    while pending:
        node = pending.pop()
        if node.graph is not None and not node.outputs[0].uses() and not node.outputs[0].is_graph_output():
            pending += node.predecessors()
            node.graph.remove(node, safe=True)


def _detach(node: ir.Node) -> None:
    for position in range(len(node.inputs)):
        node.replace_input_with(position, None)


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def made_by(value: ir.Value, *ops: str) -> ir.Node | None:
    producer = value.producer()
    return producer if producer is not None and producer.op_type in ops else None


def used_once(value: ir.Value) -> bool:
    return len(value.uses()) == 1


def edge_group(value: ir.Value) -> ir.Node | None:
    """The Group that made the value, if it selects neighbours, and so repeats each of its source's rows many times."""
    return made_by(value, "Group") if len(rows_of(value)) == 2 else None
