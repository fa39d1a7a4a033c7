"""Converted peers and compiled artifacts are kept between runs, under a digest of whatever they are made from."""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path

from poem_runtime.files import cache_folder, replacing

ROOT = Path(__file__).parents[2]
KEPT_SECONDS = 3600  # another run may still be using the file that this one replaces


def cached(name: str, sources: list[Path], write: Callable[[Path], object], *settings: object) -> Path:
    """The file that `write` makes. `sources` are files, or folders of source code."""
    digest = hashlib.sha256(repr(settings).encode())
    for source in sources:
        for file in sorted(source.rglob("*")) if source.is_dir() else [source]:
            if file is source or file.suffix in (".py", ".c", ".h", ".j2"):
                digest.update(file.read_bytes())
    folder = cache_folder("bench")
    path = folder / f"{digest.hexdigest()[:16]}-{name}"
    if not path.exists():
        for stale in folder.glob(f"{'?' * 16}-{name}"):
            if time.time() - stale.stat().st_mtime > KEPT_SECONDS:
                stale.unlink(missing_ok=True)
        with replacing(path) as temporary:
            write(temporary)
    return path
