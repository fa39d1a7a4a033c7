"""The pretrained models: NAME.safetensors for the packed weights, and a card for each in cards.json."""

import json
import os
from pathlib import Path
from typing import Any

from poem_runtime.errors import PoemError

_FOLDER = Path(__file__).parent


def cards() -> dict[str, dict[str, Any]]:
    """Each model's card, with its data set's credits and terms filled in."""
    stored = json.loads((_FOLDER / "cards.json").read_text(encoding="utf-8"))
    return {
        name: {**card, "data": stored["data"][card["data"]], "bytes": _weights(name).stat().st_size}
        for name, card in stored["models"].items()
    }


def locate(model: str | os.PathLike[str]) -> Path:
    """The file at a path, or else that of the pretrained model with this name."""
    path = Path(model)
    if path.is_file():
        return path
    if str(model) in cards():
        return _weights(str(model))
    if path.is_dir():
        raise PoemError(f"{path}: a folder, not a checkpoint")
    raise PoemError(f"{path}: no such file or pretrained model; `poem models` lists those")


def _weights(name: str) -> Path:
    return _FOLDER / f"{name}.safetensors"
