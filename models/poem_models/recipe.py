"""The settings of a training run. Each field is also an option of `poem train`."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from poem_runtime.errors import PoemError
from poem_runtime.format.description import FRAMES, require_choice
from poem_runtime.preparation.rotations import ROTATIONS

RECONSTRUCTION = 0.001
EM = 0.01

# The defaults for data that comes from a sensor.
FOR_SCANS = {"rotate": "z", "scans": 0.5, "fewest_points": 32}

_WARM_UP = 0.1


def _setting(default: Any, meaning: str, least: float = 0, most: float = math.inf, choices: Any = None) -> Any:
    return field(default=default, metadata={"help": meaning, "range": (least, most), "choices": choices})


@dataclass(frozen=True)
class Recipe:
    epochs: int = _setting(40, "passes over the training set", 1)
    points: int = _setting(1024, "points in a cloud at the end of training, and when deployed", 1)
    first_points: int = _setting(256, "points in a cloud at the start, when fewer are quicker", 1)
    all_points_from: float = _setting(0.93, "the share of the steps after which clouds have all their points", 0, 1)
    first_points_share: float = _setting(0.8, "of the steps before that; the rest take a count in between", 0, 1)
    labelled_points: int = _setting(64, "points of a cloud that some segmenters label in a step; 0 is all")
    batch: int = _setting(64, "clouds in a step, over all processes", 2)
    epoch_clouds: int = _setting(0, "clouds drawn for each epoch; 0 is all of them")
    learning_rate: float = _setting(0.008, "Adam's peak rate")
    weight_decay: float = _setting(0.0, "the share of a weight matrix that a step takes away, over the rate")
    average: float = _setting(0.0, "the last share of the steps, whose weights are averaged into the result", 0, 1)
    balance: float = _setting(0.0, "0 draws every cloud alike, and 1 every class", 0, 1)
    seed: int = _setting(0, "seeds the weights, the order and the augmentation", 0, 2**32 - 1)
    rotate: str = _setting("none", "turn each cloud at random about the up axis, or to any pose", choices=ROTATIONS)
    frame: str = _setting("none", "the canonical frame that clouds are turned to", choices=FRAMES)
    stretch: float = _setting(0.2, "scale each axis by up to 1 + this, either way")
    shift: float = _setting(0.02, "move each cloud by up to this along each axis, and scale it by as much")
    mirror: bool = _setting(False, "swap left and right in half the clouds", 0, 1)
    scans: float = _setting(0.0, "the share of clouds seen as by a scanner: one-sided, sparse, uneven and noisy", 0, 1)
    sparse: float = _setting(0.0, "the share of clouds that only lose points", 0, 1)
    fewest_points: int = _setting(128, "that those clouds may be left with; the model calls fewer unknown", 1)
    outliers: float = _setting(0.0, "the share of a classifier's clouds that are generated, and of no class", 0, 0.5)
    mix: float = _setting(0.0, "the share of a classifier's clouds in which part is another cloud's", 0, 0.5)
    label_smoothing: float = _setting(0.1, "the share of each target that is spread over all classes", 0, 1)
    reconstruction: float = _setting(RECONSTRUCTION, "the weight of POEM's reconstruction loss, lambda")
    em: float = _setting(EM, "the weight of POEM's EM term, tau")
    pull_in_gradient: bool = _setting(False, "add those two terms to the gradient, as the paper does", 0, 1)
    transforms_from: float = _setting(0.0, "the share of the steps for which T-Nets rest at the identity", 0, 0.99)
    distillation: float = _setting(0.5, "the teacher's share of the loss, if there is a teacher", 0, 1)
    calibration: int = _setting(2048, "clouds for the final estimate of the batch-norm statistics")
    prepare: bool = _setting(True, "compute a network's fixed features once; this rules out augmentation", 0, 1)
    validation: bool = _setting(True, "hold out the validation split and score it", 0, 1)
    held_out: int = _setting(0, "validation clouds to hold out, leaving the others to train on; 0 is all")

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name.replace("_", " "), getattr(self, setting.name)
            least, most = setting.metadata["range"]
            if setting.metadata["choices"]:
                require_choice(name, value, setting.metadata["choices"])
            elif not (least <= value <= most and math.isfinite(value)):
                allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                raise PoemError(f"{name} must be {allowed}, not {value}")

    def rate_at(self, progress: float) -> float:
        """A linear rise, then half a cosine down to 0. `progress` runs from 0 to 1."""
        if progress < _WARM_UP:
            return self.learning_rate * (0.05 + 0.95 * progress / _WARM_UP)
        return self.learning_rate * (1 + math.cos(math.pi * (progress - _WARM_UP) / (1 - _WARM_UP))) / 2

    def points_at(self, progress: float) -> int:
        """Few points are quick, but a maximum grows with the count, so the run must end on the deployed one."""
        first = min(self.first_points, self.points)
        if progress < self.first_points_share * self.all_points_from:
            return first
        return math.isqrt(first * self.points) if progress < self.all_points_from else self.points
