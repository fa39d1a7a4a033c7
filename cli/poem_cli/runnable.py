"""An artifact, an ONNX file or a PyTorch model behind one calling convention."""

from pathlib import Path

import numpy as np

from poem_models.evaluation import Runnable
from poem_runtime.artifact import Artifact, is_artifact, read
from poem_runtime.format.description import Description


def names_artifact(source: str) -> bool:
    return is_artifact(source) or Path(source).suffix.lower() == ".poem"


def open_artifact(source: str, target: str = "host") -> Artifact:
    """Read an artifact, or compile a model."""
    if names_artifact(source):
        return read(source)
    import poem_compile

    return poem_compile.compile(source, target)


def open_runnable(source: str | Artifact, threads: int = 1) -> Runnable:
    """An ONNX file is compiled, and an artifact for another architecture runs under QEMU."""
    if isinstance(source, str) and not names_artifact(source) and Path(source).suffix.lower() != ".onnx":
        return _pytorch(source)
    from poem_runtime.devices.runner import load_anywhere

    return Runnable.of_model(load_anywhere(open_artifact(source) if isinstance(source, str) else source, threads))


def _pytorch(source: str) -> Runnable:
    import torch

    import poem_models

    net = poem_models.load(source)

    def forward(clouds: np.ndarray, categories: np.ndarray | None) -> np.ndarray:
        inputs = [torch.from_numpy(array) for array in (clouds, categories) if array is not None]
        with torch.no_grad():
            logits = net(*inputs).numpy()
        return logits.reshape(len(clouds), -1, logits.shape[-1])

    return Runnable(forward, net.description or Description(task=net.spec.task), bool(net.spec.categories))
