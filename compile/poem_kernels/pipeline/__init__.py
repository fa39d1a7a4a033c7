"""The input pipeline as kernels: from a sensor's buffer to the network's input, and from its output to labels.

`poem_runtime.preparation.pipeline` and `poem_runtime.execution.answers` say what they mean. Both functions are

    int32_t SYMBOL(const uint8_t *constants, uint8_t *scratch, const void *points, size_t stride, const field *fields,
                   int32_t count, int32_t up, int32_t organised, int32_t raw, int32_t category,
                   float *inputs, const float *logits, int32_t *labels, result *result);

"prepare" fills `inputs` and the result's counts. The network then runs, and "conclude" fills the rest from `logits` and
from what "prepare" left in `scratch`.
"""

from collections.abc import Callable

from poem_kernels.builder import Builder, Library
from poem_kernels.pipeline.call import Call, Plan, constants_for
from poem_kernels.pipeline.frames import turn_to_frame
from poem_kernels.pipeline.labels import conclude
from poem_kernels.pipeline.normalising import fill_inputs
from poem_kernels.pipeline.selection import select_rows

__all__ = ["Plan", "constants_for", "write"]


def write(library: Library, plan: Plan) -> tuple[dict[str, str], int]:
    """Add the functions to a library. Return their symbols by their jobs, and the bytes of scratch that they share."""
    bodies: dict[str, Callable[[Call], None]] = {"prepare": _prepare, "conclude": conclude}
    symbols, scratch = {}, 0
    for job, body in bodies.items():
        code = Builder(library)
        body(Call(code, plan))
        symbols[job] = f"{library.prefix}_{job}"
        code.finish(symbols[job])
        scratch = max(scratch, code.scratch_needed.fixed)
    return symbols, scratch


def _prepare(call: Call) -> None:
    count, zeros = select_rows(call)
    call.result["points"] = count
    with call.code.when(count > 0):
        fill_inputs(call, count, zeros)
        if call.plan.steps.frame != "none":
            turn_to_frame(call)
