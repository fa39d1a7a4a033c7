"""Fuse elementwise nodes, and a threshold that ends them, into formulas that keep their steps in registers."""

import onnx_ir as ir

from poem_compile.cpu.operators import Formula, Step
from poem_compile.ir.elementwise import ELEMENTWISE
from poem_compile.ir.graph import inputs_of
from poem_compile.ir.operators import Threshold
from poem_compile.ir.rewriting import Tape, remove_if_unused

# Each step is unrolled over several vectors, so very long formulas would be slow to compile and spill.
MOST_STEPS = 32
STEPS = {"Real", *ELEMENTWISE}


def fuse_formulas(graph: ir.Graph) -> None:
    order = {node: position for position, node in enumerate(graph)}
    for root in reversed(list(graph)):
        if root.graph is None or (root.op_type not in STEPS and root.op_type != "Threshold"):
            continue
        members = sorted(_members(root, order), key=order.__getitem__)
        results = [member.outputs[0] for member in members]
        operands = list(dict.fromkeys(value for node in members for value in inputs_of(node) if value not in results))
        numbers = {value: number for number, value in enumerate(operands + results)}
        steps = [
            Step(node.op_type, tuple(numbers[value] for value in inputs_of(node)))
            for node in members
            if node.op_type in STEPS
        ]
        tape = Tape(root)
        fused = tape.add(Formula(tuple(steps), Threshold.of(root) if root.op_type == "Threshold" else None), *operands)
        graph.insert_after(root, tape.nodes)
        root.outputs[0].replace_all_uses_with(fused, replace_graph_outputs=True)
        remove_if_unused(root)


def _members(root: ir.Node, order: dict[ir.Node, int]) -> set[ir.Node]:
    """The root, and the elementwise nodes of its shape whose results nothing else reads."""
    members, candidates = {root}, set(root.predecessors())
    while candidates and len(members) < MOST_STEPS:
        node = max(candidates, key=order.__getitem__)
        candidates.remove(node)
        alike = node.op_type in STEPS and node.outputs[0].shape == root.outputs[0].shape
        if alike and members.issuperset(node.successors()):
            members.add(node)
            candidates.update(node.predecessors())
    return members
