"""Writing results so that no file is lost: not to a failure, and not to a slip in naming the output."""

import filecmp
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from poem_runtime import kinds
from poem_runtime.errors import PoemError
from poem_runtime.kinds import Kind

FileName = str | os.PathLike[str]


def check_output(path: FileName, kind: Kind | None, inputs: Iterable[object] = ()) -> None:
    """Refuse now what writing would refuse after the work, and an output that is one of the `inputs`.

    Inputs that name no file, such as None, a module or a pretrained name, are passed over.
    """
    check_outputs([(path, kind)], inputs)


def check_outputs(outputs: Iterable[tuple[FileName, Kind | None]], inputs: Iterable[object] = ()) -> None:
    """`check_output` for several results, which must also differ from each other."""
    read = {_identity(name) for name in inputs if isinstance(name, str | os.PathLike) and os.path.isfile(name)}
    taken = set()
    for path, kind in outputs:
        with _naming_failures(path):
            if os.path.isfile(path) and _identity(path) in read:
                raise PoemError(f"{path} is one of the inputs; choose another name for the output")
            if _is_stream(path):
                continue
            final = Path(os.path.realpath(path))
            # The usual file systems of macOS and Windows ignore letter case.
            spelling = str(final) if sys.platform == "linux" else str(final).casefold()
            if spelling in taken:
                raise PoemError(f"two results would both be written to {path}")
            taken.add(spelling)
            folder = next(parent for parent in final.parents if parent.exists())
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise PoemError(f"cannot write {path}: {folder} is not a writable folder")
            _require_replaceable(path, kind)


@contextmanager
def replacing(path: FileName, kind: Kind | None = None, *, executable: bool = False) -> Iterator[Path]:
    """Yield a temporary file whose contents go to `path` if the block succeeds.

    A file that is there must be empty, of this `kind`, or equal to the new one; without a kind, as for a cache, any
    file is replaced. It keeps its permissions. A symbolic link stays, and a FIFO or a device is written to.
    """
    name = f".{os.urandom(6).hex()}.partial{Path(path).suffix}"
    with _naming_failures(path):
        if _is_stream(path):
            with tempfile.TemporaryDirectory() as folder:
                yield Path(folder, name)
                with Path(folder, name).open("rb") as written, open(path, "ab") as stream:
                    shutil.copyfileobj(written, stream)
            return
        final = Path(os.path.realpath(path))
        final.parent.mkdir(parents=True, exist_ok=True)
        temporary = final.parent / name
        try:
            if executable or final.exists():
                temporary.touch(0o777 if executable else 0o666)
                _copy_permissions(final, temporary)
            yield temporary
            if not (final.exists() and filecmp.cmp(final, temporary, shallow=False)):
                _require_replaceable(path, kind)
            with temporary.open("rb+") as written:  # Windows syncs only what is open for writing
                os.fsync(written.fileno())
            temporary.replace(final)
        finally:
            temporary.unlink(missing_ok=True)


def write_atomically(path: FileName, data: bytes, kind: Kind | None = None, *, executable: bool = False) -> None:
    with replacing(path, kind, executable=executable) as temporary:
        temporary.write_bytes(data)


def cache_folder(name: str) -> Path:
    """A folder for results that can be made again, under the user's cache directory."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "poem-edge" / name


@contextmanager
def _naming_failures(path: FileName) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PoemError(f"cannot write {path}: {error.strerror or error}") from error


def _identity(file: FileName | int) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _is_stream(path: FileName) -> bool:
    """Whether `path` is written to in place. Refuses what can be neither written to nor replaced."""
    try:
        mode = os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    if stat.S_ISDIR(mode) or stat.S_ISBLK(mode):
        raise PoemError(f"cannot write {path}: it is a {'folder' if stat.S_ISDIR(mode) else 'disk'}; name a file")
    # /dev/stdout leads to a regular file when the shell redirects it, and the shell holds that file open.
    with suppress(OSError):
        return not stat.S_ISREG(mode) or _identity(path) in (_identity(1), _identity(2))
    return False


def _require_replaceable(path: FileName, kind: Kind | None) -> None:
    if not os.path.exists(path):
        return
    if not os.access(path, os.W_OK):
        raise PoemError(f"cannot write {path}: it is read-only")
    with open(path, "rb") as file:
        head = file.read(kinds.HEAD_BYTES)
    if head and kind and not kind.recognises(head):
        found = kinds.describe(head)
        unknown = "exists" if kind is kinds.NOTHING else f"is not {kind.name} from {kinds.MARK}"
        what = f"is {found}" if found else unknown
        raise PoemError(f"{path} {what}, so it will not be replaced; choose another name, or delete it first")


def _copy_permissions(old: Path, new: Path) -> None:
    """Before anything is written, so that a private file is never readable. FAT and Windows have no owners to copy."""
    if not os.access(old, os.W_OK):
        return
    status = old.stat()
    for user, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError, AttributeError):
            os.chown(new, user, group)
    with suppress(OSError):
        shutil.copystat(old, new)  # with access control lists; writing then sets the time anew
