"""POEM's two pulls on the latent weights: the reconstruction loss and the EM term."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from poem_models.layers import BinaryLinear, sign
from poem_models.recipe import EM, RECONSTRUCTION

_VARIANCE_FLOOR = 1e-12


@dataclass(frozen=True)
class Mixture:
    """Two one-dimensional Gaussians, the lower first. Each field has two entries."""

    share: Tensor
    mean: Tensor
    variance: Tensor

    @classmethod
    def fit(cls, weights: Tensor, upper: Tensor) -> "Mixture":
        """The M step, given how much each of the flat `weights` belongs to the upper component."""
        membership = torch.stack([1 - upper, upper])
        count = membership.sum(1).clamp(min=_VARIANCE_FLOOR)
        mean = membership @ weights / count
        variance = (weights - mean[:, None]).square_().mul_(membership).sum(1) / count
        return cls(count / len(weights), mean, variance.clamp(min=_VARIANCE_FLOOR))

    def upper(self, weights: Tensor) -> Tensor:
        """The E step: the probability that each weight comes from the upper component."""
        log_height = self.share.log() - self.variance.log() / 2
        log_density = (weights - self.mean[:, None]).square_().mul_(-0.5 / self.variance[:, None])
        return (log_density[1] - log_density[0]).add_(log_height[1] - log_height[0]).sigmoid_()


def em_pull(weights: Tensor) -> Tensor:
    """EM(W): for weights between the two modes, the way to the modes, weighted by membership; otherwise 0.

    The mixture restarts from the signs every time. Carried from step to step, both of its means collapse onto 0.
    """
    flat = weights.flatten()
    positive = (flat > 0).to(flat.dtype)
    if positive.min() == positive.max():
        return torch.zeros_like(weights)
    upper = Mixture.fit(flat, positive).upper(flat)
    low, high = Mixture.fit(flat, upper).mean
    pull = upper.mul_(high - low).add_(low).sub_(flat)
    return pull.mul_((flat > low) & (flat < high)).view_as(weights)


class PoemUpdate:
    """Applies POEM's update to the 1-bit layers of `module`. Call `step` after each `optimizer.step()`.

        W     -= lr * (reconstruction * (W - scale * sign(W)) - em * EM(W)),   then clipped to [-1, 1]
        scale -= lr * reconstruction * (scale - mean |W|),                     then made non-negative

    The pulls act outside the optimiser, as AdamW's weight decay does. Inside the gradient, Adam would magnify them
    until they froze the signs. They are tiny, so they are applied once in `every` steps, that many times as hard.
    With both set to 0 this is plain straight-through training.
    """

    def __init__(
        self, module: nn.Module, reconstruction: float = RECONSTRUCTION, em: float = EM, every: int = 32
    ) -> None:
        self.layers = [layer for layer in module.modules() if isinstance(layer, BinaryLinear)]
        self.reconstruction, self.em, self.every = reconstruction, em, every
        self.steps = 0

    @torch.no_grad()
    def step(self, optimizer: torch.optim.Optimizer) -> None:
        self.steps += 1
        pulling = self.steps % self.every == 0 and (self.reconstruction or self.em)
        rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
        for layer in self.layers:
            if layer.weight not in rates or layer.weight.grad is None:
                continue
            if pulling:
                to_weight, to_scale = self._gradients(layer)
                rate = float(rates[layer.weight]) * self.every
                layer.weight.sub_(to_weight, alpha=rate)
                layer.scale.sub_(to_scale, alpha=rate / layer.weight.shape[1])
            layer.weight.clamp_(-1, 1)
            layer.scale.abs_()

    @torch.no_grad()
    def add_to_gradients(self) -> None:
        """The paper's form, for comparison: call it before `optimizer.step()`, and `step` with no pulls after."""
        for layer in self.layers:
            if layer.weight.grad is not None and layer.scale.grad is not None:
                to_weight, to_scale = self._gradients(layer)
                layer.weight.grad += to_weight
                layer.scale.grad += to_scale

    def _gradients(self, layer: BinaryLinear) -> tuple[Tensor, Tensor]:
        signs = sign(layer.weight)
        error = (layer.weight - layer.scale[:, None] * signs).mul_(self.reconstruction)
        to_scale = -signs.mul_(error).sum(1)
        # The paper adds EM(W) to the gradient, which would drive weights into the valley between the modes.
        return error.sub_(em_pull(layer.weight), alpha=self.em) if self.em else error, to_scale
