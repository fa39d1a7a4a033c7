"""Tell the user's own code from the libraries', to name its lines in messages."""

import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parent)
_STANDARD = Path(sysconfig.get_path("stdlib"))
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')


def is_users(file: str) -> bool:
    path = Path(file)
    standard = path.is_relative_to(_STANDARD) and "site-packages" not in path.parts
    return not (
        standard or file.startswith(("<eval_with_key>", "<frozen")) or any(map(path.is_relative_to, _LIBRARIES))
    )


def innermost_line(frames: Iterable[tuple[str, int | str | None]]) -> str | None:
    """The last of these frames that is the user's, as "model.py:12". The folder is left out, since exports keep it."""
    lines = [f"{Path(file).name}:{line}" for file, line in frames if is_users(file)]
    return lines[-1] if lines else None


def line_of_trace(text: str) -> str | None:
    return innermost_line(_FRAME.findall(text))


def line_of_error(error: BaseException) -> str | None:
    return innermost_line((frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__))


def current_line() -> str | None:
    return innermost_line((frame.filename, frame.lineno) for frame in traceback.extract_stack())


def first_line(error: BaseException) -> str:
    """The error in brief, with the user's line that raised it."""
    cause, line = str(error).strip().partition("\n")[0], line_of_error(error)
    return f"{cause}, at {line}" if line else cause
