"""Whether a run may write its checkpoint, or continue the one that is there."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from poem_models import checkpoint
from poem_models.networks.base import Network
from poem_models.recipe import Recipe
from poem_runtime import kinds
from poem_runtime.errors import PoemError
from poem_runtime.files import check_outputs

_DIGESTS = {
    "data": "other data",
    "targets": "other labels",
    "names": "other class names",
    "taught": "another teacher",
    "places": "other places held out",
}


def earlier_run(path: Path, resume: bool, inputs: Iterable[Any]) -> checkpoint.Checkpoint | None:
    """The run to resume, if any. Fails now, and not after an epoch, if `path` cannot or should not be replaced."""
    found = None
    if path.is_file() and path.stat().st_size:
        try:
            found = checkpoint.read(path)
        except PoemError as error:
            raise PoemError(f"{error}; training will not replace it") from error
        if found.optimizer and not resume:
            raise PoemError(f"{path} holds an unfinished run; continue it with --resume, or delete it")
    if found is None or found.optimizer or not resume:
        check_outputs([(path, kinds.UNFINISHED_RUN), (f"{path}.csv", kinds.TRAINING_LOG)], inputs)
    return found


def identity(
    network: Network, recipe: Recipe, evidence: dict[str, list[np.ndarray]], teacher: Network | None
) -> dict[str, Any]:
    """All that decides a run, as JSON would give it back. `evidence` has the arrays that stand for the data."""
    described = network.description
    assert described is not None
    settings = {
        **asdict(recipe),
        **asdict(network.spec),
        **{name: _digest(*arrays) for name, arrays in evidence.items()},
        "names": zlib.crc32(json.dumps([described.labels, described.categories]).encode()),
        "preprocessing": asdict(described.preprocessing),
        "teacher": teacher is not None,
        "taught": teacher and _digest(*(tensor.cpu().numpy() for tensor in teacher.state_dict().values())),
    }
    return json.loads(json.dumps(settings))


def require_same_run(path: Path | None, earlier: dict[str, Any], now: dict[str, Any]) -> None:
    if not earlier:
        raise PoemError(f"cannot resume {path}: it records no training run; start from its weights with --from")
    for name, value in now.items():
        if earlier.get(name, value) != value:
            change = _DIGESTS.get(name) or f"{name.replace('_', ' ')} {earlier[name]}, not {value}"
            raise PoemError(f"cannot resume {path}: it was trained with {change}")


def _digest(*arrays: np.ndarray) -> int:
    value = 0
    for array in arrays:
        value = zlib.crc32(array.ravel().data, value)
    return value
