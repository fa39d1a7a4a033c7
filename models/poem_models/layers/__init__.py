"""The layers of POEM, and the fused steps that train them."""

from poem_models.layers.blocks import Block
from poem_models.layers.fused import sign
from poem_models.layers.units import BatchNorm, BinaryLinear, Folding, Linear, PReLU, Unit, Units, concatenate

__all__ = ["BatchNorm", "BinaryLinear", "Block", "Folding", "Linear", "PReLU", "Unit", "Units", "concatenate", "sign"]
