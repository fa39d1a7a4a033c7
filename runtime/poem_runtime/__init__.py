"""Load and run compiled point-cloud networks. NumPy is the only dependency, and nothing is imported before its use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from poem_runtime.errors import PoemError

if TYPE_CHECKING:
    from poem_runtime.artifact import Artifact
    from poem_runtime.clouds import read_cloud
    from poem_runtime.execution.model import Model, load
    from poem_runtime.labelling import label_files
    from poem_runtime.recordings import read_recording

__all__ = ["Artifact", "Model", "PoemError", "label_files", "load", "read_cloud", "read_recording"]

_HOMES = {
    "Artifact": "artifact",
    "Model": "execution.model",
    "label_files": "labelling",
    "load": "execution.model",
    "read_cloud": "clouds",
    "read_recording": "recordings",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]
