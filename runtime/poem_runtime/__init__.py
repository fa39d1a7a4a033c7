"""Load and run compiled point-cloud networks. NumPy is the only dependency, and nothing is imported before its use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from poem_runtime.errors import PoemError

if TYPE_CHECKING:
    from poem_runtime.artifact import Artifact
    from poem_runtime.clouds import read_cloud
    from poem_runtime.execution.model import Model, load

__all__ = ["Artifact", "Model", "PoemError", "load", "read_cloud"]

_HOMES = {"Artifact": "artifact", "Model": "execution.model", "load": "execution.model", "read_cloud": "clouds"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]
