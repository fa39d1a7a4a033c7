"""Applying local rewrite rules to a row graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
from numpy.typing import ArrayLike

from poem_compile.ir.graph import constant, node_of, operator_of, rows_of, type_of
from poem_compile.ir.operators import Concat, Elementwise, Group, Operator, Pool
from poem_compile.ir.operators.reals import Reduction
from poem_compile.ir.types import GraphError

Pass = Callable[[ir.Graph], None]


class Tape:
    """Collects the nodes that replace one node. They take its name."""

    def __init__(self, replaced: ir.Node) -> None:
        self.name = replaced.name or ""
        self.nodes: list[ir.Node] = []

    def add(self, operator: Operator, *inputs: ir.Value, name: str | None = None) -> ir.Value:
        self.nodes.append(node_of(operator, inputs, name or self.name))
        return self.nodes[-1].outputs[0]

    def apply(self, function: str, *operands: ir.Value | ArrayLike) -> ir.Value:
        """An elementwise function. Numbers and arrays become constants."""
        inputs = [item if isinstance(item, ir.Value) else constant(item) for item in operands]
        return self.add(Elementwise(function), *inputs)

    def concat(self, parts: Sequence[ir.Value]) -> ir.Value:
        return parts[0] if len(parts) == 1 else self.add(Concat(), *parts)

    def group(self, source: ir.Value, index: ir.Value) -> ir.Value:
        return self.add(Group(), source, index)

    def pool(self, source: ir.Value, how: Reduction) -> ir.Value:
        return self.add(Pool(how), source)

    def like(self, node: ir.Node, inputs: Sequence[ir.Value], **changed: Any) -> ir.Value:
        """The node again, on other inputs."""
        return self.add(replace(operator_of(node), **changed), *inputs, name=node.name)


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
                if (new := type_of(replacement)) != (old := type_of(node.outputs[0])):
                    raise GraphError(f"{rule.__name__} replaced {old} by {new} in {node.name}")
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


def made_by(value: ir.Value, *ops: str) -> ir.Node | None:
    producer = value.producer()
    return producer if producer is not None and producer.op_type in ops else None


def used_once(value: ir.Value) -> bool:
    return len(value.uses()) + value.is_graph_output() == 1


def edge_group(value: ir.Value) -> ir.Node | None:
    """The Group that made the value, if it selects neighbours, and so repeats each of its source's rows many times."""
    return made_by(value, "Group") if len(rows_of(value)) == 2 else None
