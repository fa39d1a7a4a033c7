"""What the pipeline's kernels know while compiling, and the arguments and memory that they share when they run."""

from dataclasses import dataclass

import numpy as np

from poem_kernels.builder import CACHE_LINE, Builder
from poem_kernels.pipeline.arrays import PADDING, Array
from poem_kernels.vectors import Expr, cast, round_up
from poem_runtime import frames
from poem_runtime.format.description import UP_AXES, Description, Preprocessing, Scene
from poem_runtime.preparation.rotations import upright_columns
from poem_runtime.preparation.rules import HEADINGS

# The 32-bit words of `poem_model_result`, in order.
RESULT_FIELDS = {"confidence": "float32"} | dict.fromkeys(
    ("unknown", "points", "dropped", "runs", "object_count"), "int32"
)


@dataclass(frozen=True)
class Plan:
    description: Description
    width: int  # numbers for each point
    outputs: int  # numbers in the output or, if `per_point`, in each row of it
    per_point: bool
    answer: str

    @property
    def steps(self) -> Preprocessing:
        return self.description.preprocessing

    @property
    def scene(self) -> Scene:
        assert self.description.scene
        return self.description.scene


def constants_for(plan: Plan) -> bytes:
    return b"".join(table.tobytes() for table in _tables(plan).values())


def _tables(plan: Plan) -> dict[str, np.ndarray]:
    turns = [upright_columns(axis, plan.steps, plan.width) for axis in UP_AXES]
    scene = plan.description.scene
    angles = np.arange(HEADINGS if scene else 0) * (np.pi / 2 / HEADINGS)
    return {
        "places": np.array([] if plan.steps.frame == "none" else frames.samples_for(plan.steps.frame), "<f8"),
        # For each up axis and column: the field that it comes from, and whether that is negated.
        "turns": np.array([np.column_stack([sources, np.less(signs, 0)]) for sources, signs in turns], "<i4"),
        "part_offsets": np.array(plan.description.part_offsets, "<i4"),
        "headings": np.array([np.cos(angles), np.sin(angles)], "<f4"),
        # The last stands for any number that is no label.
        "countable": np.isin(np.arange(len(scene.codes) + 1), scene.countable).astype("<i4") if scene else np.empty(0),
    }


class Result:
    def __init__(self, words: Array) -> None:
        self._fields = {name: (words + at).viewed_as(kind) for at, (name, kind) in enumerate(RESULT_FIELDS.items())}

    def __getitem__(self, name: str) -> Expr:
        return self._fields[name][0]

    def __setitem__(self, name: str, value: Expr) -> None:
        self._fields[name][0] = value


class Call:
    """Declares the parameters, and lays out the part of the scratch that lasts from one function to the next."""

    def __init__(self, code: Builder, plan: Plan) -> None:
        def array(element: str) -> Array:
            return Array(code, code.pointer_parameter(), element)

        self.code, self.plan = code, plan
        code.constants, code.scratch = code.pointer_parameter(), code.pointer_parameter()
        self.points, self.stride, self.fields = code.pointer_parameter(), code.parameter(code.index), array(code.index)
        numbers = [cast(code.index, code.parameter("int32")) for _ in range(7)]
        self.count, self.up, self.organised, self.raw, self.category, capacity, self.run = numbers
        code.capacity = code.let(round_up(capacity, CACHE_LINE))
        self.inputs, self.logits, self.labels = array("float32"), array("float32"), array("int32")
        self.result = Result(array("int32"))
        self.objects, self.members = code.pointer_parameter(), array("int32")

        self.tables, start = {}, code.constants
        for name, table in _tables(plan).items():
            self.tables[name], start = Array(code, start, table.dtype.name), start + table.nbytes

        if plan.description.scene and plan.scene.frame != "blocks":
            return  # nothing is sampled
        self.zeros_are_missing = Array.take(code, "int32", 1)
        self.rows = Array.take(code, "int32", plan.steps.points)  # of the sampled points in the scan
        self.pitch = round_up(plan.steps.points + PADDING, PADDING)
        self.sample = Array.take(code, "float64", plan.width * self.pitch)  # a column every `pitch` numbers
        self.xyz = [self.sample + axis * self.pitch for axis in range(3)]

    def take_columns(self, count: int) -> list[Array]:
        return [Array.take(self.code, "float64", self.pitch) for _ in range(count)]
