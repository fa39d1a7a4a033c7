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


class Network(nn.Module):
    """Maps points (batch, points, channels) to logits (batch, classes) or (batch, points, classes).

    Subclasses define `forward(points, category=None)`.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.description: Description | None = None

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
