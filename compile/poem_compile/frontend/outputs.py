"""Choose the one output of an ONNX graph that is compiled."""

import onnx_ir as ir

from poem_compile.frontend.tensors import Unsupported

VIEWS = ("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast")


def chosen_output(graph: ir.Graph, name: str | None) -> ir.Value:
    """The output of that name. Without one, the answer is taken only where the other outputs are steps on the way to
    it, as a T-Net's matrix or the pooled features are: it is the output called "logits", or else the first.
    """
    outputs = {value.name: value for value in graph.outputs}
    names = ", ".join(map(repr, outputs))
    if name is not None:
        if name not in outputs:
            raise Unsupported(f"it has no output {name!r}; its outputs are {names}")
        return outputs[name]
    answer = outputs.get("logits", graph.outputs[0])
    steps = _sources_of(answer)
    if not all(_viewed(value) in steps for value in graph.outputs):
        raise Unsupported(f"it has the outputs {names}; choose one with --output-name, or with output= in Python")
    return answer


def _viewed(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and node.op_type in VIEWS and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def _sources_of(value: ir.Value) -> set[ir.Value]:
    """The value, and all that it is computed from."""
    found, waiting = {value}, [value]
    while waiting:
        if (node := waiting.pop().producer()) is None:
            continue
        branches = [item.as_graph() for item in node.attributes.values() if item.type == ir.AttributeType.GRAPH]
        read = {*node.inputs, *(output for branch in branches for output in branch.outputs)}
        new = [source for source in read if source is not None and source not in found]
        found.update(new)
        waiting += new
    return found
