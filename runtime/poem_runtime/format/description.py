"""What a network's numbers mean. One description travels from the data set through checkpoint and ONNX to artifact."""

from dataclasses import asdict, dataclass, field
from math import inf
from typing import Any

from poem_runtime.errors import PoemError

TASKS = ("classify", "segment")
NORMALISATIONS = ("unit-sphere", "centre", "none")
UP_AXES = ("x", "y", "z", "-x", "-y", "-z")
FRAMES = ("none", "svd", "moment")
CHANNEL_WIDTHS = {"normals": 3, "colors": 3, "intensity": 1, "returns": 2}
SCENE_FRAMES = ("sensor", "map", "blocks")
LARGEST_CODE = 0xFFFF  # a .label file has the instance above it
MAX_MODEL_POINTS = 10_000_000


def require_choice(what: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise PoemError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")


@dataclass(frozen=True)
class Preprocessing:
    """How a scan becomes the network's input. `preparation.pipeline` gives the steps."""

    points: int = 1024
    # "unit-sphere": the mean at the origin and the farthest point at radius 1. "centre" keeps the real size.
    normalisation: str = "unit-sphere"
    up: str = "z"  # the upright axis of the network's input
    channels: tuple[str, ...] = ()  # what follows x, y and z, in order
    frame: str = "none"
    scan_up: str = "z"  # the upright axis of a scan that states none
    scales: tuple[float, ...] = ()  # what each channel is divided by; empty if the training did not record that
    least_points: int | None = None  # fewer distinct points give `unknown`; None is an eighth of `points`

    def __post_init__(self) -> None:
        if not isinstance(self.points, int) or not 1 <= self.points <= MAX_MODEL_POINTS:
            raise PoemError(f"the point count must be from 1 to {MAX_MODEL_POINTS:,}, not {self.points!r}")
        require_choice("normalisation", self.normalisation, NORMALISATIONS)
        require_choice("up axis", self.up, UP_AXES)
        require_choice("up axis", self.scan_up, UP_AXES)
        require_choice("canonical frame", self.frame, FRAMES)
        for channel in self.channels:
            require_choice("channel", channel, tuple(CHANNEL_WIDTHS))
        if len(set(self.channels)) < len(self.channels):
            raise PoemError(f"a channel is named twice in {', '.join(self.channels)}")
        if self.scales and (len(self.scales) != len(self.channels) or not all(0 < s < inf for s in self.scales)):
            raise PoemError(f"expected a positive scale for each of {len(self.channels)} channels, not {self.scales}")
        if self.least_points is not None and (not isinstance(self.least_points, int) or self.least_points < 0):
            raise PoemError(f"the least point count must be a whole number from 0, not {self.least_points!r}")

    @property
    def width(self) -> int:
        """Numbers for each point, coordinates included."""
        return 3 + sum(CHANNEL_WIDTHS[channel] for channel in self.channels)

    @property
    def points_needed(self) -> int:
        """A cloud with fewer distinct points than this is `unknown`."""
        return self.points // 8 if self.least_points is None else min(self.least_points, self.points)

    def columns(self, channel: str) -> range:
        """Where a channel is among a point's numbers. Empty if the model does not take it."""
        if channel not in self.channels:
            return range(0)
        first = 3 + sum(CHANNEL_WIDTHS[other] for other in self.channels[: self.channels.index(channel)])
        return range(first, first + CHANNEL_WIDTHS[channel])

    def scale(self, channel: str) -> float | None:
        return dict(zip(self.channels, self.scales, strict=False)).get(channel)


@dataclass(frozen=True)
class Calibration:
    """The confidence is the largest softmax of logits / `temperature`. Below `least_confidence` it is `unknown`."""

    temperature: float = 1.0
    least_confidence: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.temperature < inf:
            raise PoemError(f"the temperature must be above 0, not {self.temperature!r}")
        if not 0 <= self.least_confidence <= 1:
            raise PoemError(f"the least confidence must be from 0 to 1, not {self.least_confidence!r}")


@dataclass(frozen=True)
class Scene:
    """How a model covers a whole scan, in metres with z up, and what its labels are called in files.

    In the "sensor" frame the network sees one whole sweep as it is. In the "map" frame it sees all the points of a
    tile, moved by a multiple of `grid`. In "blocks" it takes each square column of side `grid` as a cloud of its own.
    """

    codes: tuple[int, ...]  # each label's class code
    aliases: tuple[tuple[int, int], ...] = ()  # further codes, each with the label that it counts as
    grid: float = 0.0
    reach: float = 0.0  # no point further than this from a square of the grid changes a label inside it
    frame: str = "map"
    countable: tuple[int, ...] = ()  # the labels whose points form objects
    cell: float = 0.0  # the finest voxel's side, which sizes tiles to the memory; 0 for a sixteenth of the grid

    def __post_init__(self) -> None:
        require_choice("scene frame", self.frame, SCENE_FRAMES)
        codes = [*self.codes, *(code for code, _ in self.aliases)]
        if not self.codes or len(set(codes)) < len(codes) or not all(0 <= code <= LARGEST_CODE for code in codes):
            raise PoemError(f"class codes must differ, and be from 0 to {LARGEST_CODE:,}")
        if not all(0 <= label < len(self.codes) for label in (*self.countable, *(label for _, label in self.aliases))):
            raise PoemError(f"a scene's labels are numbered from 0 to {len(self.codes) - 1}")
        if self.frame != "sensor" and not (0 < self.grid <= 1000 and 0 <= self.reach <= 1000 and self.cell >= 0):
            raise PoemError(f"a scene's grid and reach must be up to 1,000 m, not {self.grid} and {self.reach}")

    @property
    def labels_by_code(self) -> dict[int, int]:
        return {code: label for label, code in enumerate(self.codes)} | dict(self.aliases)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Scene":
        return cls(
            tuple(map(int, data["codes"])),
            tuple((int(code), int(label)) for code, label in data["aliases"]),
            float(data["grid"]),
            float(data["reach"]),
            data["frame"],
            tuple(map(int, data["countable"])),
            float(data.get("cell", 0)),
        )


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
    calibration: Calibration = field(default_factory=Calibration)
    scene: Scene | None = None  # for a model that labels whole scans

    def __post_init__(self) -> None:
        require_choice("task", self.task, TASKS)
        if self.scene and (self.task != "segment" or self.categories or self.preprocessing.up != "z"):
            raise PoemError("a scene model segments, takes no category, and has z up")
        if self.scene and len(self.scene.codes) != len(self.labels):
            raise PoemError(f"{len(self.labels)} labels need as many class codes, not {len(self.scene.codes)}")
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
            # Format 1 records neither scales nor a calibration, and its scans stand as its training data did.
            lists = {"channels": tuple(steps["channels"]), "scales": tuple(map(float, steps.get("scales", ())))}
            return cls(
                name=str(data["name"]),
                task=data["task"],
                labels=tuple(map(str, data["labels"])),
                categories=tuple(map(str, data["categories"])),
                part_offsets=tuple(map(int, data["part_offsets"])),
                preprocessing=Preprocessing(**{"scan_up": steps["up"], **steps, **lists}),
                calibration=Calibration(**data.get("calibration", {})),
                scene=Scene.from_json(data["scene"]) if data.get("scene") else None,
            )
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise PoemError(f"the model's description is malformed: {cause}") from error
