"""The part of a batch norm that a fused step needs."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F


class Norm(NamedTuple):
    """What a batch norm knows of some of its channels."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor
    bias: Tensor
    training: bool
    momentum: float
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.batch_norm(x.reshape(-1, x.shape[-1]), *self).view(x.shape)
