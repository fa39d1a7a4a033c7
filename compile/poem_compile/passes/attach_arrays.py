"""Copy the caller's arrays in and out, so that no other kernel meets their layout."""

import onnx_ir as ir

from poem_compile.ir.graph import node_of
from poem_compile.ir.operators import Load, LoadCategory, Store
from poem_compile.ir.rewriting import remove_if_unused


def attach_arrays(graph: ir.Graph) -> None:
    graph.append(node_of(Store(), [graph.outputs[0]], "output"))
    graph.outputs[0] = graph[-1].outputs[0]
    for operator, value in zip((Load(), LoadCategory()), graph.inputs, strict=False):
        load = node_of(operator, [value], "input")
        graph.insert_before(graph[0], load)
        value.replace_all_uses_with(load.outputs[0])
        load.replace_input_with(0, value)
    for node in list(graph):
        remove_if_unused(node)
