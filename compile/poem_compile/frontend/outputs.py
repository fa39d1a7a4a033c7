"""Choose the one output of an ONNX graph that is compiled, and tell what it holds."""

from typing import Literal

import onnx_ir as ir

from poem_compile.frontend.tensors import Kind, Unsupported

Answer = Literal["scores", "class", "probability"]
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
    steps = sources_of(answer)
    if not all(_viewed(value) in steps for value in graph.outputs):
        raise Unsupported(f"it has the outputs {names}; choose one with --output-name, or with output= in Python")
    return answer


def answer_of(output: ir.Value, kind: Kind) -> Answer:
    """What an output of one channel holds: a class's number, the probability of class 1, or else its logit."""
    node = _viewed(output).producer()
    op = None if node is None else node.op_type
    if kind != "real" or op in ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"):
        return "class"
    return "probability" if op == "Sigmoid" else "scores"


def _viewed(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and node.op_type in VIEWS and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def sources_of(value: ir.Value) -> set[ir.Value]:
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
