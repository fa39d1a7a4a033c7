"""1-bit point-cloud networks in PyTorch: layers, data sets, training, ONNX export and pretrained weights."""

import importlib
from typing import TYPE_CHECKING, Any

from poem_models.registry import NETWORKS, create

if TYPE_CHECKING:
    from poem_models.checkpoint import load, save
    from poem_models.conversion import binarize
    from poem_models.export import to_onnx
    from poem_models.replacing import replace_geometry
    from poem_models.training import train
    from poem_models.update import PoemUpdate

__all__ = ["NETWORKS", "PoemUpdate", "binarize", "create", "load", "replace_geometry", "save", "to_onnx", "train"]

# Imported on first use, so that the data sets and the model cards work without PyTorch.
_HOMES = {
    "PoemUpdate": "update",
    "binarize": "conversion",
    "load": "checkpoint",
    "replace_geometry": "replacing",
    "save": "checkpoint",
    "to_onnx": "export",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
