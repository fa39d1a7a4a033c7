"""The mean of a run's last weights, which lies nearer the middle of a flat minimum than any one of them."""

import torch
from torch import Tensor, nn

EVERY = 8  # steps; neighbouring ones hardly differ


class Average:
    def __init__(self, network: nn.Module, first_step: int) -> None:
        self.parameters, self.first_step = dict(network.named_parameters()), first_step
        self.means: dict[str, Tensor] = {}

    @torch.no_grad()
    def note(self, step: int) -> None:
        """Call it after each step, counted from the run's start."""
        earlier, between = divmod(step - self.first_step, EVERY)
        if earlier >= 0 and not between:
            for name, parameter in self.parameters.items():
                self.means.setdefault(name, torch.zeros_like(parameter)).lerp_(parameter, 1 / (earlier + 1))

    @torch.no_grad()
    def adopt(self) -> None:
        for name, mean in self.means.items():
            self.parameters[name].copy_(mean)
