"""A network that sees a sample of one cloud."""

from poem_kernels.pipeline.call import Call
from poem_kernels.pipeline.frames import turn_to_frame
from poem_kernels.pipeline.labels import conclude
from poem_kernels.pipeline.normalising import fill_inputs
from poem_kernels.pipeline.selection import select_rows

__all__ = ["conclude", "prepare"]


def prepare(call: Call) -> None:
    count, zeros = select_rows(call)
    call.result["points"] = count
    with call.code.when(count > 0):
        fill_inputs(call, count, zeros)
        if call.plan.steps.frame != "none":
            turn_to_frame(call)
