"""Everything that can be known about an artifact without running it."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypeVar

from poem_runtime.format.description import Description
from poem_runtime.format.layout import Layout
from poem_runtime.format.records import Arena, Kernel, Layer, Tap, Work

Record = TypeVar("Record")


@dataclass(frozen=True)
class Variant:
    """One set of kernels, and the CPU features it needs under the names that Linux gives them."""

    schedule: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class SelfTest:
    """The cloud and expected output are inside the image, where `poem-run` can reach them too."""

    points: int
    oracle: str  # what computed the expected output
    tolerance: float  # the largest difference allowed in any output


@dataclass(frozen=True)
class Manifest:
    id: str  # a digest of the network and its description, a hyphen, and one of this build; benchmark results carry it
    prefix: str  # begins every C symbol
    target: str
    architecture: str  # "x86_64", "aarch64" or "armv7"
    variants: tuple[Variant, ...]  # best first
    description: Description | None  # None for an ONNX file that does not carry one
    input_layout: Layout
    output_layout: Layout
    input_channels: int
    output_channels: int
    output_rows: int | None  # None: a row for each point
    takes_category: bool
    categories: int  # how many there are; 0 if none or unknown
    max_points: int
    arena: Arena
    layers: tuple[Layer, ...]
    kernels: tuple[Kernel, ...]
    code_bytes: int  # machine code of the kernels, all variants together
    constant_bytes: int
    self_test: SelfTest
    # What the output holds: "scores" (logits), "probability" (class 1's, alone) or "class" (its number).
    answer: str = "scores"
    has_pipeline: bool = False  # whether its `predict` is the generated one, which format 1 lacks

    @property
    def usual_points(self) -> int:
        """The point count that the graph fixes or the network was trained at."""
        return self.effective_description.preprocessing.points

    @property
    def effective_description(self) -> Description:
        return effective(self.description, self.input_layout, self.output_rows is None)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "description": self.description.to_json() if self.description else None,
            "input_layout": self.input_layout.to_json(),
            "output_layout": self.output_layout.to_json(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Manifest":
        return _record(
            cls,
            stored,
            variants=tuple(Variant(variant["schedule"], tuple(variant["features"])) for variant in stored["variants"]),
            description=stored["description"] and Description.from_json(stored["description"]),
            input_layout=Layout.from_json(stored["input_layout"]),
            output_layout=Layout.from_json(stored["output_layout"]),
            arena=_record(Arena, stored["arena"]),
            layers=tuple(
                _record(Layer, layer, multiply_adds=_record(Work, layer["multiply_adds"])) for layer in stored["layers"]
            ),
            kernels=tuple(
                _record(Kernel, kernel, tap=kernel["tap"] and _record(Tap, kernel["tap"]))
                for kernel in stored["kernels"]
            ),
            self_test=_record(SelfTest, stored["self_test"]),
        )


def effective(description: Description | None, input_layout: Layout, per_point: bool) -> Description:
    """What `predict` follows. A graph that came with no description gets the default preprocessing."""
    found = description or Description(task="segment" if per_point else "classify")
    points = input_layout.points or found.preprocessing.points
    return replace(found, preprocessing=replace(found.preprocessing, points=points))


def _record(kind: type[Record], stored: dict[str, Any], **parsed: Any) -> Record:
    """Unknown keys are skipped, so that a later release can add some without a new format version."""
    known = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{key: value for key, value in (stored | parsed).items() if key in known})
