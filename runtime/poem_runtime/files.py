"""Writing files so that a failure leaves the previous contents in place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from poem_runtime.errors import PoemError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds."""
    final = Path(path)
    temporary = final.parent / f".{os.urandom(6).hex()}.partial{final.suffix}"
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb") as written:
            os.fsync(written.fileno())
        temporary.replace(final)
    except OSError as error:
        raise PoemError(f"cannot write {final}: {error.strerror or error}") from error
    finally:
        if temporary.exists():
            temporary.unlink()


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def cache_folder(name: str) -> Path:
    """A folder for results that can be made again, under the user's cache directory."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "poem-edge" / name
