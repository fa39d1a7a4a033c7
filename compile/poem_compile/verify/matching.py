"""Finding what an artifact reports in the model that it is said to come from."""

from collections import Counter, defaultdict
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from poem_compile.frontend import Imported
from poem_compile.ir import graph as rows
from poem_compile.ir.elementwise import Reals
from poem_compile.ir.layers import count_layers, name_layers
from poem_compile.ir.operators import Dense
from poem_compile.verify.findings import ROUNDING, Finding
from poem_compile.verify.taps import Tapped, TappedNeighbours, TappedSigns
from poem_compile.verify.untapped import UntappedSigns
from poem_runtime.errors import PoemError
from poem_runtime.format.manifest import Manifest
from poem_runtime.format.records import Layer, Tap

ANOTHER_MODEL = "the artifact was compiled from another model"


def match(manifest: Manifest, imported: Imported) -> list[Tapped | UntappedSigns]:
    """Each tensor that kernels report on, and each sign that they do not, in the network's order."""
    name_layers(imported.graph)
    _require_same_layers(manifest, imported.graph)
    taps: dict[str, dict[int, Tap]] = defaultdict(dict)
    for number, kernel in enumerate(manifest.kernels):
        if kernel.tap:
            taps[kernel.tap.tensor][number] = kernel.tap
    tensors = {str(value.name): value for value in imported.tensors if value.graph is imported.model.graph}
    nodes = {rows.source_of(node.outputs[0]): node for node in imported.graph}
    for name, tap in ((name, tap) for name, group in taps.items() for tap in group.values()):
        if name not in nodes or (tap.index and tap.index not in nodes):
            raise PoemError(f"{ANOTHER_MODEL}: this one has no signs or neighbours named {name!r}")

    counts_exactly = _counts_exactly(imported.graph, {layer.name for layer in manifest.layers if layer.packed})
    last_products = _last_products(imported.graph)
    found: list[Tapped | UntappedSigns] = []
    for name, node in nodes.items():
        if name not in tensors:
            continue
        allowed = None if counts_exactly and all(tap.exact for tap in taps[name].values()) else ROUNDING
        if node.op_type != "Sign":
            if taps[name]:
                finding = Finding(str(node.name), name, "neighbours", allowed)
                found.append(TappedNeighbours(tensors[name], node, taps[name], finding))
            continue
        layer, factor = str(last_products.get(node, node).name), _factor(imported.tensors[tensors[name]].value, node)
        if taps[name]:
            indices = {tap.index: nodes[tap.index].outputs[0] for tap in taps[name].values() if tap.index}
            finding = Finding(layer, name, "bits", allowed)
            found.append(TappedSigns(tensors[name], node, taps[name], finding, factor, indices))
        else:
            found.append(UntappedSigns(tensors[name], node, Finding(layer, name, "signs", ROUNDING), factor))
    return found


def _require_same_layers(manifest: Manifest, graph: ir.Graph) -> None:
    widths = tuple(rows.channels_of(value) for value in (graph.inputs[0], graph.outputs[0]))
    if widths != (manifest.input_channels, manifest.output_channels):
        raise PoemError(f"{ANOTHER_MODEL}: this one maps {widths[0]} channels to {widths[1]}")
    layers = count_layers(graph, Counter())
    for ours, theirs in zip_longest(map(_outline, manifest.layers), map(_outline, layers), fillvalue="no layer"):
        if ours != theirs:
            raise PoemError(f"{ANOTHER_MODEL}: it has {ours} where this one has {theirs}")


def _outline(layer: Layer) -> str:
    return f"{layer.name} ({layer.inputs} to {layer.outputs}, {layer.multiply_adds.at(1):,} operations for one point)"


def _factor(held: ir.Value, sign: ir.Node) -> Reals:
    """The ONNX tensor of a sign may hold a multiple of it."""
    scaling = held.producer()
    factor = None if scaling is None or scaling is sign else rows.constant_of(rows.inputs_of(scaling)[1])
    return np.ones(1, np.float32) if factor is None else factor


def _last_products(graph: ir.Graph) -> dict[ir.Node, ir.Node]:
    """For each node, the latest product that it follows from. A sign's threshold belongs to that layer."""
    order = {node: number for number, node in enumerate(graph)}
    last: dict[ir.Node, ir.Node] = {}
    for node in graph:
        if rows.operator_of(node).layer_kind in ("product", "transform"):
            last[node] = node
        elif earlier := [last[before] for before in node.predecessors() if before in last]:
            last[node] = max(earlier, key=order.__getitem__)
    return last


def _counts_exactly(graph: ir.Graph, packed: set[str]) -> bool:
    """Whether ONNX Runtime's 1-bit products are whole numbers. Sums of scaled weights round, where counts do not."""
    products = [node for node in graph if node.op_type == "Dense" and node.name in packed]
    unscaled = all(before.op_type == "Sign" for node in products for before in node.predecessors())
    return unscaled and all((np.abs(Dense.of(node).weights) == 1).all() for node in products)
