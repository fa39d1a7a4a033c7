"""What a network's numbers mean. One description travels from the data set through checkpoint and ONNX to artifact."""

from dataclasses import asdict, dataclass, field
from typing import Any

from poem_runtime.errors import PoemError

TASKS = ("classify", "segment")
NORMALISATIONS = ("unit-sphere", "none")
UP_AXES = ("x", "y", "z", "-x", "-y", "-z")
FRAMES = ("none", "svd", "moment")
CHANNEL_WIDTHS = {"normals": 3, "colors": 3, "intensity": 1}
MAX_MODEL_POINTS = 10_000_000


def require_choice(what: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise PoemError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")


@dataclass(frozen=True)
class Preprocessing:
    """How a scan becomes the network's input: resample, turn upright, normalise, then move to the canonical frame."""

    points: int = 1024
    normalisation: str = "unit-sphere"  # the mean at the origin and the farthest point at radius 1
    up: str = "z"
    channels: tuple[str, ...] = ()  # what follows x, y and z, in order
    frame: str = "none"

    def __post_init__(self) -> None:
        if not isinstance(self.points, int) or not 1 <= self.points <= MAX_MODEL_POINTS:
            raise PoemError(f"the point count must be from 1 to {MAX_MODEL_POINTS:,}, not {self.points!r}")
        require_choice("normalisation", self.normalisation, NORMALISATIONS)
        require_choice("up axis", self.up, UP_AXES)
        require_choice("canonical frame", self.frame, FRAMES)
        for channel in self.channels:
            require_choice("channel", channel, tuple(CHANNEL_WIDTHS))

    @property
    def width(self) -> int:
        """Numbers for each point, coordinates included."""
        return 3 + sum(CHANNEL_WIDTHS[channel] for channel in self.channels)


@dataclass(frozen=True)
class Description:
    """`labels` names the outputs: classes, or parts.

    Part segmentation also has `categories`; category c owns labels `part_offsets[c]` to `part_offsets[c + 1] - 1`.
    """

    name: str = ""
    task: str = "classify"
    labels: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    part_offsets: tuple[int, ...] = ()
    preprocessing: Preprocessing = field(default_factory=Preprocessing)

    def __post_init__(self) -> None:
        require_choice("task", self.task, TASKS)
        offsets = self.part_offsets
        if offsets and (len(offsets) != len(self.categories) + 1 or list(offsets) != sorted(set(offsets))):
            raise PoemError(f"{len(self.categories)} categories need {len(self.categories) + 1} rising part offsets")

    def category_index(self, category: str | int) -> int:
        """The position of a category given by name, in any letter case, or by number."""
        names = [name.casefold() for name in self.categories]
        text = str(category).casefold()
        if isinstance(category, str) and text in names:
            return names.index(text)
        if text.isdecimal() and int(text) < len(names):
            return int(text)
        raise PoemError(f"unknown category {category!r}; choose from {', '.join(self.categories)}")

    def to_json(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`."""
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Description":
        try:
            steps = data["preprocessing"]
            return cls(
                name=str(data["name"]),
                task=data["task"],
                labels=tuple(map(str, data["labels"])),
                categories=tuple(map(str, data["categories"])),
                part_offsets=tuple(map(int, data["part_offsets"])),
                preprocessing=Preprocessing(**{**steps, "channels": tuple(steps["channels"])}),
            )
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise PoemError(f"the model's description is malformed: {cause}") from error
