"""The rewrites of the row graph that suit every device, in the order they run. They need no TVM."""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from poem_compile.ir.checker import check
from poem_compile.ir.layers import count_layers, count_parameters, name_layers
from poem_compile.ir.rewriting import Pass
from poem_compile.ir.types import GraphError
from poem_compile.passes.attach_arrays import attach_arrays
from poem_compile.passes.fold_thresholds import fold_thresholds
from poem_compile.passes.fuse_patches import fuse_patches
from poem_compile.passes.hoist_channelwise import hoist_channelwise
from poem_compile.passes.note_sampled_order import note_sampled_order
from poem_compile.passes.pool_early import pool_early
from poem_compile.passes.recognise_bit_products import recognise_bit_products
from poem_compile.passes.split_products import split_products
from poem_compile.passes.subtract_counts import subtract_counts
from poem_runtime.format.records import Layer

Observer = Callable[[str, ir.Graph], None]

# These follow `recognise_bit_products`, after which the layers are counted as the network defines them.
OPTIMISATIONS: tuple[Pass, ...] = (
    hoist_channelwise,
    pool_early,
    fuse_patches,
    subtract_counts,
    split_products,
    fold_thresholds,
    note_sampled_order,
)


def optimise(graph: ir.Graph, then: Mapping[str, Pass], observe: Observer | None = None) -> tuple[Layer, ...]:
    """Rewrite an imported graph in place, ending with a device's own passes. Return the network's layers.

    The graph is checked after each pass, and then shown to `observe` with the pass's name.
    """

    def run(name: str, rewrite: Pass) -> None:
        try:
            rewrite(graph)
            check(graph)
        except GraphError as error:
            raise GraphError(f"{name}: {error}") from error
        if observe:
            observe(name, graph)

    run("import", lambda _: None)
    run("attach_arrays", attach_arrays)
    name_layers(graph)
    parameters = count_parameters(graph)
    run("recognise_bit_products", recognise_bit_products)
    layers = count_layers(graph, parameters)
    for name, rewrite in {**{step.__name__: step for step in OPTIMISATIONS}, **then}.items():
        run(name, rewrite)
    return layers
