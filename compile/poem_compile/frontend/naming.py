"""How nodes are named in reports and in messages."""

import ast
import re
from pathlib import PureWindowsPath

import onnx_ir as ir

from poem_compile.frontend import geometry

SOURCE_KEY = "poem.source"  # written by poem_models.to_onnx: the line of the user's code that made the node
# A frame of the stack traces that the two PyTorch exporters record.
FRAME = re.compile(r"""File "([^"\n]+)", line (\d+)|^(\S[^\n]*\.py)\((\d+)\): """, re.MULTILINE)
LIBRARIES = {"torch", "poem_models"}


def described(node: ir.Node) -> str:
    name, layer = node.name or node.outputs[0].name, layer_name(node)
    place = f" in {layer}" if node.name and layer not in node.name else ""
    line = f", from {source}" if (source := _source_line(node)) else ""
    return f"node {name!r} ({f'{node.domain}.{node.op_type}'.lstrip('.')}{place}{line})"


def _source_line(node: ir.Node) -> str | None:
    """The innermost line outside the libraries. The older exporter lists its frames from the inside out."""
    frames = [frame[:2] for frame in reversed(FRAME.findall(node.metadata_props.get("pkg.torch.onnx.stack_trace", "")))]
    frames += [frame[2:] for frame in FRAME.findall(node.doc_string or "")]
    paths = ((PureWindowsPath(file), line) for file, line in frames if file)  # which reads either kind of separator
    lines = (f"{path.name}:{line}" for path, line in paths if LIBRARIES.isdisjoint(path.parts))
    return node.metadata_props.get(SOURCE_KEY) or next(lines, None)


def layer_name(node: ir.Node) -> str:
    """The path of the PyTorch module that made the node, as either exporter records it, or else the node's name."""
    if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        try:
            *_, module, step = ["", *map(str, ast.literal_eval(scopes))]
        except (ValueError, SyntaxError, TypeError):
            module, step = "", node.name or node.op_type
        # A convolution merged with its batch norm is given the batch norm's scope, but its weights keep their name.
        if node.op_type == "Conv" and (weights := node.inputs[1]) and (weights.name or "").endswith(".weight"):
            module = str(weights.name).removesuffix(".weight")
    elif node.name and node.name.startswith("/"):
        *path, step = node.name[1:].split("/")
        # Each level of a Sequential repeats the name of the level above: "/mlp/mlp.0/Conv".
        module = ".".join(
            part for part, deeper in zip(path, [*path[1:], ""], strict=False) if not deeper.startswith(f"{part}.")
        )
    else:
        return node.name or f"{node.op_type}_{node.outputs[0].name}"
    if node.domain == geometry.DOMAIN:
        return f"{module}.{node.op_type}".lstrip(".")
    return module or step
