"""What every kind of recording provides."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from poem_runtime.errors import PoemError


class CutShort(Exception):
    """Raised after the last whole message of a recording that was never closed, or whose end is missing."""


class Message(NamedTuple):
    topic: str
    kind: str  # its type's name
    encoding: str  # "ros1" or "cdr"
    nanoseconds: int
    data: bytes


class Container(Protocol):
    def topics(self, path: Path) -> Iterator[tuple[str, str]]:
        """Each topic and its type, perhaps more than once."""

    def messages(self, path: Path, topic: str) -> Iterator[Message]: ...


def expand_start(compression: str, data: bytes) -> bytes:
    """As much of a chunk as its bytes give. The libraries' own calls give nothing unless it is whole."""
    if compression in ("", "none"):
        return data
    if compression == "bz2":
        from bz2 import BZ2Decompressor

        return BZ2Decompressor().decompress(data)
    if compression == "lz4":
        from lz4.frame import LZ4FrameDecompressor

        return LZ4FrameDecompressor().decompress(data)
    if compression == "zstd":
        from zstandard import ZstdDecompressor

        return ZstdDecompressor().decompressobj().decompress(data)
    raise PoemError(f"unknown compression {compression[:20]!r}")
