"""What the built-in networks share with each other and offer to the trainer."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from poem_models.layers import Linear, Units
from poem_runtime.errors import PoemError

if TYPE_CHECKING:
    from poem_runtime.format.description import Description


@dataclass(frozen=True)
class Spec:
    """All that is needed to build a network again. Checkpoints store it as JSON."""

    network: str
    classes: int  # for segmentation, the parts or labels that a point can have
    task: str = "classify"
    binary: bool = True
    channels: int = 3  # of a point; the first three are its coordinates
    categories: int = 0  # of objects, for part segmentation; 0 for scenes and for classification
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments of the network's class


class Alignment(nn.Module):
    """A part that starts as the identity, so that the trainer may skip it for a while, and that may add to the loss."""

    resting = False
    penalty: Tensor | None = None


class Network(nn.Module):
    """Maps points (batch, points, channels) to logits (batch, classes) or (batch, points, classes).

    Subclasses define `forward(points, category=None)`. The rest is all that the trainer knows of a network.
    """

    centred = False  # it relies on the origin, so training must not shift clouds
    thins = False  # it has `thin`, and so always gets whole clouds
    prepares = False  # it has `prepare` and `forward_prepared`
    takes_scans = False  # it uses the voxel operators, and so exports with a batch of one
    labelled = 0  # in training, a segmenter may give logits for only this many of the first points; 0 is all

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.description: Description | None = None

    def thin(self, fraction: float) -> None:
        """Train on this share of the rows. A segmenter then gives logits for that many of the first points."""
        raise NotImplementedError

    def prepare(self, points: Tensor) -> Tensor:
        """Features of each point in which nothing is learned, so that a trainer needs them once for each data set."""
        raise NotImplementedError

    def forward_prepared(self, features: Tensor, category: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def rest_alignments(self, resting: bool) -> None:
        for alignment in self._alignments():
            alignment.resting = resting

    def take_penalties(self) -> list[Tensor]:
        """What the last forward pass adds to the loss."""
        penalties = []
        for alignment in self._alignments():
            if alignment.penalty is not None:
                penalties.append(alignment.penalty)
                alignment.penalty = None
        return penalties

    def _alignments(self) -> list[Alignment]:
        return [module for module in self.modules() if isinstance(module, Alignment)]

    def one_hot(self, category: Tensor | None) -> Tensor:
        """(batch,) category numbers as (batch, 1, categories)."""
        if category is None:
            raise PoemError(f"{self.spec.network} segments parts, so it needs each cloud's category")
        numbers = torch.arange(self.spec.categories, device=category.device)
        return (category.unsqueeze(1) == numbers).float().unsqueeze(1)


class Head(nn.Module):
    """Units of the given widths, then the real layer that gives the logits."""

    def __init__(self, *widths: int, classes: int, binary: bool) -> None:
        super().__init__()
        self.hidden = Units(*widths, binary=binary)
        self.dropout = nn.Identity() if binary else nn.Dropout(0.3)  # the sign regularises enough
        self.logits = Linear(widths[-1], classes, bias=True)

    def forward(self, *parts: Tensor) -> Tensor:
        return self.logits(self.dropout(self.hidden(*parts)))
