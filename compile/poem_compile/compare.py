"""Compare an artifact with its source model, layer by layer.

In a 1-bit network one flipped bit changes everything after it, so two free runs say little about where a fault is.
Here ONNX Runtime is steered: each layer is fed the signs and neighbours that the artifact computed. A difference then
belongs to the layer that shows it, and its distance from the threshold tells rounding from a fault.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest
from operator import add
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.frontend import Imported, import_onnx
from poem_compile.ir import graph as rows
from poem_compile.ir.layers import count_layers, name_layers
from poem_compile.verify.findings import OUTPUT_ROUNDING, ROUNDING, Comparison, Finding
from poem_compile.verify.steered import SteeredModel
from poem_compile.verify.taps import Tapped, TappedNeighbours, TappedSigns, nearly_flips, scale_of
from poem_runtime.errors import PoemError
from poem_runtime.execution.model import Model
from poem_runtime.format.records import Layer, Tap

__all__ = ["Comparison", "compare"]

ANOTHER_MODEL = "the artifact was compiled from another model"


def compare(
    model: Model,
    source: str | os.PathLike[str] | onnx.ModelProto,
    clouds: NDArray[Any],
    categories: Sequence[int] | NDArray[Any] | None = None,
) -> Comparison:
    """Compare on (clouds, points, channels), whatever the graph's own layout."""
    if not len(clouds):
        raise PoemError("there are no clouds to compare on")
    imported = import_onnx(source)
    name_layers(imported.graph)
    sites = _sites(model, imported)
    reported = {site.value for site in sites}
    signs = (node for node in imported.graph if node.op_type == "Sign" and node.outputs[0] not in reported)
    unreported = [margin for node in signs for margin in node.inputs if margin is not None]
    watched = [*unreported, *(value for site in sites for value in site.watched)]
    steered = SteeredModel(imported, [site.tensor for site in sites], watched)

    clear: list[list[Finding]] = []
    doubtful: list[list[Finding]] = []
    for number, cloud in enumerate(np.asarray(clouds, np.float32)):
        findings = _on_cloud(model, imported, steered, sites, cloud, None if categories is None else categories[number])
        faulty = any(finding.verdict == "fault" for finding in findings)
        in_doubt = faulty and any(nearly_flips(steered.table(margin)) for margin in unreported)
        (doubtful if in_doubt else clear).append(findings)
    # A sign that no kernel reports cannot be steered, so its rounding flip looks like a fault further on. Such flips
    # are rare: if half the clouds seem to have one, it is a fault after all.
    if len(doubtful) >= len(clear):
        clear, doubtful = clear + doubtful, []
    return Comparison(len(clear), tuple(reduce(add, layer) for layer in zip(*clear, strict=True)), len(doubtful))


def _on_cloud(
    model: Model,
    imported: Imported,
    steered: SteeredModel,
    sites: list[Tapped],
    cloud: NDArray[Any],
    category: int | None,
) -> list[Finding]:
    found, trace = model.trace(cloud, category)
    for site in sites:
        site.start(trace, steered.shape_of(site.value, len(cloud)))
    # Bits that were computed before a grouping can be placed only once its index is known, which in turn may depend
    # on earlier bits. Each run settles at least one more layer.
    for _ in range(len(sites) + 1):
        expected = steered.run(cloud, category or 0, {site.tensor: site.given() for site in sites})
        if not sum(site.follow_indices(steered) for site in sites):
            break
    found = imported.output_layout.from_rows(found[None], False).reshape(-1)
    if found.size != expected.size:
        raise PoemError(f"{ANOTHER_MODEL}: this one gives {expected.size:,} numbers for a cloud, not {found.size:,}")
    different = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    output = Finding("output", str(imported.model.graph.outputs[0].name), "outputs", OUTPUT_ROUNDING)
    output = output.measured(found.size, np.abs(found[different] - expected[different]), scale_of(expected))
    return [*(site.judge(steered) for site in sites), output]


def _sites(model: Model, imported: Imported) -> list[Tapped]:
    manifest = model.manifest
    widths = tuple(rows.channels_of(value) for value in (imported.graph.inputs[0], imported.graph.outputs[0]))
    if widths != (manifest.input_channels, manifest.output_channels):
        raise PoemError(f"{ANOTHER_MODEL}: this one maps {widths[0]} channels to {widths[1]}")
    layers = count_layers(imported.graph, Counter())
    for ours, theirs in zip_longest(map(_outline, manifest.layers), map(_outline, layers), fillvalue="no layer"):
        if ours != theirs:
            raise PoemError(f"{ANOTHER_MODEL}: it has {ours} where this one has {theirs}")
    taps: dict[str, dict[int, Tap]] = defaultdict(dict)
    for number, kernel in enumerate(manifest.kernels):
        if kernel.tap:
            taps[kernel.tap.tensor][number] = kernel.tap
    tensors = {str(value.name): value for value in imported.tensors if value.graph is imported.model.graph}
    nodes = {rows.source_of(node.outputs[0]): node for node in imported.graph}
    for name, tap in ((name, tap) for name, group in taps.items() for tap in group.values()):
        if name not in nodes or (tap.index and tap.index not in nodes):
            raise PoemError(f"{ANOTHER_MODEL}: this one has no signs or neighbours named {name!r}")

    counts_exactly = _counts_exactly(imported, {layer.name for layer in manifest.layers if layer.packed})
    last_products = _last_products(imported.graph)
    sites: list[Tapped] = []
    for name, node in nodes.items():
        if name not in taps or name not in tensors:
            continue
        layer = str((last_products.get(node, node) if node.op_type == "Sign" else node).name)
        allowed = None if counts_exactly and all(tap.exact for tap in taps[name].values()) else ROUNDING
        if node.op_type != "Sign":
            sites.append(TappedNeighbours(tensors[name], node, taps[name], Finding(layer, name, "neighbours", allowed)))
            sites[-1].watched.append(node.outputs[0])
            continue
        signs = TappedSigns(tensors[name], node, taps[name], Finding(layer, name, "bits", allowed))
        signs.indices = {tap.index: nodes[tap.index].outputs[0] for tap in taps[name].values() if tap.index}
        signs.watched += signs.indices.values()
        if (scaling := imported.tensors[signs.tensor].value.producer()) is not node:
            signs.factor = scaling.inputs[1].const_value.numpy()  # type: ignore[union-attr]
        sites.append(signs)
    return sites


def _last_products(graph: ir.Graph) -> dict[ir.Node, ir.Node]:
    """For each node, the latest product that it follows from. A sign's threshold belongs to that layer."""
    order = {node: number for number, node in enumerate(graph)}
    last: dict[ir.Node, ir.Node] = {}
    for node in graph:
        if node.op_type in ("Dense", "Transform"):
            last[node] = node
        elif earlier := [last[before] for before in node.predecessors() if before in last]:
            last[node] = max(earlier, key=order.__getitem__)
    return last


def _outline(layer: Layer) -> str:
    return f"{layer.name} ({layer.inputs} to {layer.outputs}, {layer.multiply_adds.at(1):,} operations for one point)"


def _counts_exactly(imported: Imported, packed: set[str]) -> bool:
    """Whether ONNX Runtime's 1-bit products are whole numbers. Sums of scaled weights round, where counts do not."""
    products = [node for node in imported.graph if node.op_type == "Dense" and node.name in packed]
    unscaled = all(before.op_type == "Sign" for node in products for before in node.predecessors())
    return unscaled and all((np.abs(rows.attribute(node, "weights")) == 1).all() for node in products)
