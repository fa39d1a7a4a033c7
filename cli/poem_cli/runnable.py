"""An artifact, an ONNX file or a PyTorch model behind one calling convention."""

from pathlib import Path

from poem_models.evaluation import Runnable
from poem_runtime.artifact import Artifact, is_artifact, read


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
        import poem_models

        return Runnable.of_module(poem_models.load(source))
    from poem_runtime.devices.runner import load_anywhere

    return Runnable.of_model(load_anywhere(open_artifact(source) if isinstance(source, str) else source, threads))
