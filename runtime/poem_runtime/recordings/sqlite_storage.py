"""The SQLite files of ROS 2 bags. rosbags counts the messages on opening one, which fails if its end is missing."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import apsw

from poem_runtime.errors import PoemError
from poem_runtime.recordings.container import CutShort, Message

MAGIC = b"SQLite format 3\0"
# An index may lie in the missing pages.
MESSAGES = "SELECT topic_id, timestamp, data FROM messages NOT INDEXED WHERE topic_id IN ({}) ORDER BY id"


class _WholePagesFile(apsw.VFSFile):
    """SQLite fills the rest of a cut page with zeros, which would end up as points. So that page is hidden from it."""

    def xFileSize(self) -> int:
        return super().xFileSize() // (page := _page_bytes(self.xRead(100, 0))) * page


class _WholePages(apsw.VFS):
    NAME = "poem-whole-pages"

    def __init__(self) -> None:
        super().__init__(self.NAME, "")

    def xOpen(self, name: str | apsw.URIFilename | None, flags: list[int]) -> apsw.VFSFile:
        return (_WholePagesFile if flags[0] & apsw.SQLITE_OPEN_MAIN_DB else apsw.VFSFile)("", name, flags)


WHOLE_PAGES = _WholePages()


def topics(path: Path) -> Iterator[tuple[str, str]]:
    with _opened(path) as database:
        yield from database.execute("SELECT name, type FROM topics")


def messages(path: Path, topic: str) -> Iterator[Message]:
    with _opened(path) as database:
        listed = database.execute("SELECT id, type, serialization_format FROM topics WHERE name = ?", [topic])
        kinds = {number: (kind, encoding) for number, kind, encoding in listed}
        for number, time, data in database.execute(MESSAGES.format(",".join("?" * len(kinds))), list(kinds)):
            yield Message(topic, *kinds[number], time, data)


def _page_bytes(header: bytes) -> int:
    stated = int.from_bytes(header[16:18], "big")
    return stated if stated > 1 else 65536


@contextmanager
def _opened(path: Path) -> Iterator[apsw.Connection]:
    with path.open("rb") as file:
        header = file.read(100)
    if not header.startswith(MAGIC):
        raise PoemError("not a ROS 2 bag: it is no SQLite database")
    is_cut = path.stat().st_size < max(1, int.from_bytes(header[28:32], "big")) * _page_bytes(header)
    # A recorder that was killed leaves its last messages in a log beside the file.
    has_log = (log := path.with_name(f"{path.name}-wal")).exists() and log.stat().st_size > 0
    address = f"{path.resolve().as_uri()}?{'mode=ro' if has_log else 'immutable=1'}"
    flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
    try:
        with closing(apsw.Connection(address, flags, WHOLE_PAGES.NAME if is_cut else None)) as database:
            if is_cut:
                database.execute("PRAGMA writable_schema = ON")  # or SQLite refuses a file shorter than its header says
            yield database
    except apsw.Error as error:
        if not is_cut:
            raise PoemError(f"not a ROS 2 bag, or a damaged one ({error})") from error
    if is_cut:
        raise CutShort
