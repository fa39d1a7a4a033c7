"""A plan as text: each stage's kernels, and where their results lie. Values have the numbers of the printed graph."""

import onnx_ir as ir

from poem_compile.cpu.plan import Plan
from poem_compile.cpu.stages import EdgeLoop
from poem_compile.ir.printer import value_names
from poem_kernels.builder import Size


def printed_plan(graph: ir.Graph, plan: Plan) -> str:
    names, lines = value_names(graph), []
    for number, (stage, private) in enumerate(zip(plan.stages, plan.private, strict=True)):
        lines.append(f"stage {number}, rows: {stage.rows[0]}")
        for step in stage.steps:
            nodes, indent = (step.nodes, "    ") if isinstance(step, EdgeLoop) else ([step], "  ")
            if isinstance(step, EdgeLoop):
                lines.append(f"  edges of {', '.join(names[index] for index in step.indices)}")
            for node in nodes:
                value = node.outputs[0]
                keys = [key for key in (value, (step, value), (node, 0)) if key in private.offsets]
                if value in plan.shared.offsets:
                    place = f"shared + {_bytes(plan.shared.offsets[value])}"
                else:
                    place = f"thread + {_bytes(private.offsets[keys[0]])}" if keys else "the caller's output"
                lines.append(f"{indent + names[value]:8} {node.op_type:16} {place}")
    return "\n".join([*lines, ""])


def _bytes(size: Size) -> str:
    return f"{size.fixed:,}" + f" + {size.per_point:,} a point" * bool(size.per_point)
