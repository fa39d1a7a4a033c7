"""The input pipeline as kernels: from a sensor's buffer to the network's input, and from its output to labels.

`poem_runtime.preparation.pipeline` and `poem_runtime.execution.answers` say what they mean. Each function is

    int32_t SYMBOL(const uint8_t *constants, uint8_t *scratch, const void *points, size_t stride, const field *fields,
                   int32_t count, int32_t up, int32_t organised, int32_t raw, int32_t category, int32_t capacity,
                   int32_t run, float *inputs, const float *logits, int32_t *labels, result *result,
                   const object *objects, const int32_t *members);

"prepare" fills `inputs` and the result's counts. The network then runs, and "conclude" fills the rest from `logits` and
from what "prepare" left in `scratch`. The three take turns for each `run` below the result's `runs`, which only a scan
in blocks raises above 1. A model with countable labels also has "group", which fills `objects` and `members`.
"""

from collections.abc import Callable

from poem_kernels.builder import Builder, Library, Size
from poem_kernels.pipeline import blocks, clouds, objects, scenes
from poem_kernels.pipeline.call import Call, Plan, constants_for

__all__ = ["Plan", "constants_for", "write"]


def write(library: Library, plan: Plan) -> tuple[dict[str, str], Size]:
    """Add the functions to a library. Return their symbols by their jobs, and the scratch that they share."""
    scene = plan.description.scene
    kind = clouds if scene is None else blocks if scene.frame == "blocks" else scenes
    bodies: dict[str, Callable[[Call], None]] = {"prepare": kind.prepare, "conclude": kind.conclude}
    if scene and scene.countable:
        bodies["group"] = objects.group
    symbols, scratch = {}, Size()
    for job, body in bodies.items():
        code = Builder(library)
        body(Call(code, plan))
        symbols[job] = f"{library.prefix}_{job}"
        code.finish(symbols[job])
        scratch |= code.scratch_needed
    return symbols, scratch
