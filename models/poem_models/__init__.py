"""1-bit point-cloud networks in PyTorch: layers, data sets, training, ONNX export and pretrained weights."""

from poem_models.registry import NETWORKS, create

__all__ = ["NETWORKS", "create"]
