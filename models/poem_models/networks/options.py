"""Checks on a network's options, and the option that every classic network shares."""

from collections.abc import Callable
from math import inf

from poem_runtime.errors import PoemError

MOST_WIDTH = 4096

Scale = Callable[..., tuple[int, ...]]


def require_counts(**options: object) -> None:
    for name, value in options.items():
        if type(value) is not int or value < 1:
            raise PoemError(f"the option {name} must be a whole number of 1 or more, found {value!r}")


def require_positive(**options: object) -> None:
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < inf:
            raise PoemError(f"the option {name} must be a number above 0, found {value!r}")


def require_switches(**options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, bool):
            raise PoemError(f"the option {name} must be true or false, found {value!r}")


def require_width(width: int) -> None:
    require_counts(width=width)
    if width > MOST_WIDTH:
        raise PoemError(f"the option width counts a layer's channels, and can be at most {MOST_WIDTH}, not {width}")


def scaling(width: int) -> Scale:
    """Turns a classic network's published widths into those at `width`, where the published network stands for 64."""
    require_width(width)
    return lambda *widths: tuple(max(1, size * width // 64) for size in widths)
