"""Whether the kernels can run. Where they cannot, callers use plain PyTorch."""

import torch
from torch import Tensor

from poem_kernels import available

WIDTH_GRANULE = 32  # divides the inputs and the channels of every 1-bit product and norm
NARROW_INPUTS = 16  # up to this many, a real product is pooled as it is made
MOST_NEIGHBOURS = 256  # a pool's winner is kept in a byte


def exporting() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def is_cpu_float(x: Tensor) -> bool:
    """Mixed precision would hand an autograd function's backward pass another type than its forward pass saved."""
    return x.is_cpu and x.dtype == torch.float32 and not exporting() and not torch.is_autocast_enabled("cpu")


def takes(*tensors: Tensor) -> bool:
    """Kernels check nothing, so PyTorch gets whatever is unusual. A new tensor shows the default type and device."""
    return all(map(is_cpu_float, (*tensors, torch.empty(0)))) and available()
