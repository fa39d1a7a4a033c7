"""Checking a graph against the rules of its operators."""

import onnx_ir as ir

from poem_compile.ir.graph import inputs_of, operand_types, operator_of, type_of
from poem_compile.ir.types import REAL, GraphError, require


def check(graph: ir.Graph) -> None:
    """Raise GraphError, naming the first node that breaks a rule."""
    known = set(graph.inputs)
    for node in graph:
        try:
            _check_node(node, known)
        except (GraphError, TypeError) as error:  # TypeError: the rule takes another number of operands
            operands = ", ".join(map(str, operand_types(node)))
            raise GraphError(f"{node.op_type}({operands}) in {node.name}: {error}") from error
        known.add(node.outputs[0])
    (output,) = graph.outputs
    require(output in known or output.const_value is not None, "nothing in the graph computes its output")
    require(output.dtype == REAL, f"the graph's output is {type_of(output)}")


def _check_node(node: ir.Node, known: set[ir.Value]) -> None:
    (result,) = node.outputs
    ready = [value in known or value.const_value is not None for value in inputs_of(node)]
    require(len(ready) == len(node.inputs) and all(ready), "an operand is not computed before it")
    require(not node.meta and not result.meta, "it has a flag that is not an attribute")
    expected = operator_of(node).type_rule(*operand_types(node))
    if type_of(result) != expected:
        raise GraphError(f"its result is {type_of(result)}, where its rule gives {expected}")
