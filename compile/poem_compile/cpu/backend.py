"""From an imported row graph to machine code."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from poem_compile.cpu.calls import OPERATORS
from poem_compile.cpu.emit import StageWriter
from poem_compile.cpu.memory import stride_of, width_of
from poem_compile.cpu.plan import Plan
from poem_compile.cpu.program import Code, Program
from poem_compile.ir.graph import CLOUD, POINTS, channels_of, make, rows_of
from poem_compile.ir.layers import count_layers, count_parameters, name_layers
from poem_compile.ir.rewriting import BITS, inputs_of, remove_if_unused
from poem_compile.passes import OPTIMISATIONS
from poem_compile.passes.recognise_bit_products import recognise_bit_products
from poem_kernels.builder import Library
from poem_kernels.geometry.columns import EXACT_DISTANCE_CHANNELS
from poem_kernels.instruction_sets import Machine
from poem_kernels.schedules import SCHEDULES
from poem_runtime.errors import PoemError
from poem_runtime.files import write_atomically
from poem_runtime.format.records import Kernel, Layer, Tap

MOST_POINTS = 10_000_000
# Where every point searches every other, this many already take tens of seconds.
MOST_POINTS_IF_QUADRATIC = 200_000


def build(
    graph: ir.Graph,
    machines: Sequence[Machine],
    prefix: str,
    *,
    additions: Callable[[Library], Mapping[str, str]] = lambda _: {},
    dump: Path | None = None,
) -> Program:
    """Compile the graph, which is rewritten in place, for each machine.

    `additions` writes functions other than the stages into a machine's library, and returns their symbols by their
    jobs. `dump` is a folder for the graph as it stands after each pass.
    """
    result = graph.outputs[0]
    output_rows, output_channels = rows_of(result), channels_of(result)
    if len(output_rows) > 1:
        raise PoemError("the network's output has a row for each neighbour; pool over the neighbours first")
    layers = optimise(graph, dump)
    plan = Plan(graph)
    libraries = [
        Library(SCHEDULES[machine.schedule], f"{prefix}_{number}", machine.word_bits)
        for number, machine in enumerate(machines)
    ]
    writers = [
        [StageWriter(plan, number, library, f"{prefix}_probe") for number in range(len(plan.stages))]
        for library in libraries
    ]
    code = [
        _generate(machine, library, tuple(writer.finish(plan.arena) for writer in stages), additions(library))
        for machine, library, stages in zip(machines, libraries, writers, strict=True)
    ]
    return Program(
        prefix=prefix,
        code=tuple(code),
        constants=plan.constants.finished(),
        parallel=tuple(stage.rows != CLOUD for stage in plan.stages),
        arena=plan.arena,
        input_channels=channels_of(graph.inputs[0]),
        output_channels=output_channels,
        output_rows=None if output_rows == (POINTS,) else int(output_rows[0]),
        takes_category=len(graph.inputs) > 1,
        max_points=MOST_POINTS_IF_QUADRATIC if any(layer.multiply_adds.per_pair for layer in layers) else MOST_POINTS,
        layers=layers,
        kernels=_describe_kernels(plan),
    )


def optimise(graph: ir.Graph, dump: Path | None = None) -> tuple[Layer, ...]:
    """Rewrite the graph until every node is a kernel. Return the layers as the network defines them."""
    _attach_arrays(graph)
    name_layers(graph)
    parameters = count_parameters(graph)
    recognise_bit_products(graph)
    layers = count_layers(graph, parameters)
    for number, optimisation in enumerate(OPTIMISATIONS):
        optimisation(graph)
        if dump:
            write_atomically(dump / f"{number:02}-{optimisation.__name__}.txt", str(graph).encode())
    return layers


def _attach_arrays(graph: ir.Graph) -> None:
    """Copy the caller's arrays in and out, so that no other kernel meets their unpadded rows."""
    result = graph.outputs[0]
    graph.append(make("Store", [result], rows_of(result), channels_of(result), "output"))
    graph.outputs[0] = graph[-1].outputs[0]
    for op, value in zip(("Load", "LoadCategory"), graph.inputs, strict=False):
        load = make(op, [], rows_of(value), channels_of(value), "input")
        graph.insert_before(graph[0], load)
        value.replace_all_uses_with(load.outputs[0])
    for node in list(graph):
        remove_if_unused(node)


def _generate(machine: Machine, library: Library, symbols: tuple[str, ...], additions: Mapping[str, str]) -> Code:
    module = library.compile(machine)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.o")
        module.write_to_file(str(path))
        return Code(machine, path.read_bytes(), symbols, additions)


def _describe_kernels(plan: Plan) -> tuple[Kernel, ...]:
    kernels = []
    for node in (node for stage in plan.stages for node in stage.nodes):
        value, name, tap = node.outputs[0], OPERATORS[node.op_type][0], None
        layout: dict[str, Any] = {"channels": width_of(value), "row_bytes": stride_of(value)}
        if value.dtype == BITS and node.op_type not in ("Columns", "Distinct"):
            name += "_threshold"
            if place := value.meta.get("tap"):
                tap = Tap(**place, **layout, exact=node.op_type != "Formula")
        elif node.op_type == "Nearest" and (tensor := value.meta.get("source")):
            cloud = inputs_of(node)[0]
            exact = cloud.dtype == BITS or channels_of(cloud) <= EXACT_DISTANCE_CHANNELS
            tap = Tap(tensor, first_channel=0, **layout, index="", zero_is_positive=False, exact=exact)
        # A kernel that runs in several stages has its constants counted in the first.
        sizes = plan.constants.weight_bytes.pop(node, 0), plan.constants.threshold_bytes.pop(node, 0)
        kernels.append(Kernel(name, node.name or "", *sizes, tap))
    return tuple(kernels)
