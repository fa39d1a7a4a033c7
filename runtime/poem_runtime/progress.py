"""A bar on a terminal's standard error for work that takes long, where tqdm is installed."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def shown(
    items: Iterable[Item], title: str | None, total: int | None, unit: str, size: Callable[[Item], int] = lambda _: 1
) -> Iterator[Item]:
    """Pass the items on. Each counts as `size(item)` units once it is dealt with. With no title there is no bar."""
    try:
        from tqdm import tqdm
    except ModuleNotFoundError:
        title = None
    if title is None:
        yield from items
        return
    scaled = unit == "points"
    with tqdm(desc=title, total=total, unit=f" {unit}", unit_scale=scaled, delay=2, leave=False, disable=None) as bar:
        for item in items:
            yield item
            bar.update(size(item))
