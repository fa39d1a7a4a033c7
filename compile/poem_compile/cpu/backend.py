"""From an imported row graph to machine code."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx_ir as ir

from poem_compile.cpu.calls import KERNELS
from poem_compile.cpu.emit import StageWriter
from poem_compile.cpu.memory import stride_of, width_of
from poem_compile.cpu.passes import cpu_passes
from poem_compile.cpu.plan import Plan
from poem_compile.cpu.printer import printed_plan
from poem_compile.cpu.program import Code, Program
from poem_compile.ir.dump import Dump
from poem_compile.ir.graph import channels_of, inputs_of, operator_of, rows_of, source_of
from poem_compile.ir.operators import CountThreshold, Threshold
from poem_compile.ir.types import BITS, CLOUD, POINTS
from poem_compile.passes import optimise
from poem_kernels.builder import Library
from poem_kernels.geometry.columns import EXACT_DISTANCE_CHANNELS
from poem_kernels.instruction_sets import Machine
from poem_kernels.llvm import object_file
from poem_kernels.schedules import SCHEDULES, Schedule
from poem_runtime.errors import PoemError
from poem_runtime.format.records import Kernel, Tap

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
    schedules: Mapping[str, Schedule] = SCHEDULES,
    without: Collection[str] = (),
) -> Program:
    """Compile the graph, which is rewritten in place, for each machine.

    `additions` writes functions other than the stages into a machine's library, and returns their symbols by their
    jobs. `dump` is a folder for the graph after each pass, and for the plan. For measurements, `schedules` replaces the
    usual ones, and `without` names the CPU's passes to leave out, such as `cpu.passes.SHORTCUTS`.
    """
    result = graph.outputs[0]
    output_rows, output_channels = rows_of(result), channels_of(result)
    if len(output_rows) > 1:
        raise PoemError("the network's output has a row for each neighbour; pool over the neighbours first")
    (tiling,) = {schedules[machine.schedule].tiling for machine in machines}
    last_passes = {name: step for name, step in cpu_passes(tiling).items() if name not in without}
    dumped = Dump(dump) if dump else None
    layers = optimise(graph, last_passes, dumped)
    plan = Plan(graph, tiling)
    if dumped:
        dumped.write("plan", printed_plan(graph, plan))
    libraries = [
        Library(schedules[machine.schedule], f"{prefix}_{number}", machine.word_bits)
        for number, machine in enumerate(machines)
    ]
    writers = [
        [StageWriter(plan, number, library, f"{prefix}_probe") for number in range(len(plan.stages))]
        for library in libraries
    ]
    code = []
    for machine, library, stages in zip(machines, libraries, writers, strict=True):
        symbols, added = tuple(writer.finish(plan.arena) for writer in stages), additions(library)
        code.append(Code(machine, object_file(library, machine), symbols, added))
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


def _describe_kernels(plan: Plan) -> tuple[Kernel, ...]:
    kernels = []
    for node in (node for stage in plan.stages for node in stage.nodes):
        name = KERNELS[node.op_type].name + "_threshold" * (_threshold_of(node) is not None)
        # A kernel that runs in several stages has its constants counted in the first.
        sizes = plan.constants.weight_bytes.pop(node, 0), plan.constants.threshold_bytes.pop(node, 0)
        kernels.append(Kernel(name, node.name or "", *sizes, _tap(node)))
    return tuple(kernels)


def _threshold_of(node: ir.Node) -> CountThreshold | Threshold | None:
    operator = operator_of(node)
    return operator if isinstance(operator, CountThreshold) else getattr(operator, "threshold", None)


def _tap(node: ir.Node) -> Tap | None:
    value, threshold = node.outputs[0], _threshold_of(node)
    layout: dict[str, Any] = {"channels": width_of(value), "row_bytes": stride_of(value)}
    if threshold and threshold.origin:
        return Tap(**asdict(threshold.origin), **layout, exact=isinstance(threshold, CountThreshold))
    if node.op_type == "Nearest" and source_of(value):
        cloud = inputs_of(node)[0]
        exact = cloud.dtype == BITS or channels_of(cloud) <= EXACT_DISTANCE_CHANNELS
        return Tap(source_of(value), first_channel=0, **layout, index="", zero_is_positive=False, exact=exact)
    return None
