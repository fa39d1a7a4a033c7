"""Farthest point sampling is greedy, so sampling fewer points from its own result takes the first of them."""

import onnx_ir as ir

from poem_compile.ir.graph import (
    annotate,
    inputs_of,
)
from poem_compile.ir.operators import (
    FarthestPoints,
)
from poem_compile.ir.rewriting import made_by


def note_sampled_order(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type == "FarthestPoints" and (group := made_by(inputs_of(node)[0], "Group")):
            cloud, index = inputs_of(group)
            if (first := made_by(index, "FarthestPoints")) and inputs_of(first)[0] is cloud:
                second, sampled = FarthestPoints.of(node), FarthestPoints.of(first).count
                annotate(node, in_order=second.count <= min(sampled, second.among or sampled))
