"""Fitting a classifier's confidence to its answers on held-out clouds."""

import torch
from torch import Tensor
from torch.nn import functional as F

from poem_runtime.format.description import Calibration

# The share of held-out clouds that may be called unknown. It leaves room below one in twenty for harder data.
DOUBTED_SHARE = 0.03


def calibration_for(logits: Tensor, labels: Tensor) -> Calibration:
    """The temperature with the best likelihood, and the confidence that nearly all the clouds reach."""
    clouds, classes = logits.shape
    # Laplace's rule: a run of right answers does not show that the next is certain.
    doubt = 1 / (clouds + 2)
    temperatures = torch.logspace(-1, 1, 201)
    losses = [F.cross_entropy(logits / temperature, labels, label_smoothing=doubt) for temperature in temperatures]
    temperature = float(temperatures[torch.stack(losses).argmin()])
    least = float((logits / temperature).softmax(1).amax(1).quantile(DOUBTED_SHARE, interpolation="lower"))
    # On easy data every confidence is high. An answer nearer to certainty than to chance is never unknown.
    return Calibration(round(temperature, 4), round(min(least, (1 + 1 / classes) / 2), 4))
