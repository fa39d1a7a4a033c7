"""An artifact, an ONNX file or a PyTorch model behind one calling convention."""

from pathlib import Path

import numpy as np

from poem_models.evaluation import Runnable
from poem_runtime.artifact import is_artifact


def names_artifact(source: str) -> bool:
    return is_artifact(source) or Path(source).suffix.lower() == ".poem"


def open_runnable(source: str, threads: int = 1) -> Runnable:
    if names_artifact(source):
        from poem_runtime.artifact import read

        artifact = read(source)
    elif Path(source).suffix.lower() == ".onnx":
        import poem_compile

        artifact = poem_compile.compile(source)
    else:
        return _pytorch(source)
    from poem_runtime.runner import load_anywhere

    return Runnable.of_model(load_anywhere(artifact, threads))


def _pytorch(source: str) -> Runnable:
    import torch

    import poem_models

    net = poem_models.load(source)

    def forward(clouds: np.ndarray, categories: np.ndarray | None) -> np.ndarray:
        inputs = [torch.from_numpy(array) for array in (clouds, categories) if array is not None]
        with torch.no_grad():
            logits = net(*inputs).numpy()
        return logits.reshape(len(clouds), -1, logits.shape[-1])

    return Runnable(forward, net.description, bool(net.description.categories))
