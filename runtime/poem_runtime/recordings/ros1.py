"""ROS 1 bags through rosbags. It needs the index at a bag's end, so a bag without one is walked record by record."""

import io
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from rosbags.rosbag1 import Reader, ReaderError
from rosbags.rosbag1.reader import Header, RecordType, read_bytes, read_uint32

from poem_runtime.clouds.failures import MALFORMED
from poem_runtime.errors import PoemError
from poem_runtime.recordings.container import CutShort, Message, expand_start

MAGIC = b"#ROSBAG V2.0\n"
MAX_CHUNK_BYTES = 1 << 28
DAMAGE = (ReaderError, AssertionError, *MALFORMED)


def topics(path: Path) -> Iterator[tuple[str, str]]:
    if (reader := _indexed(path)) is None:
        yield from ((message.topic, message.kind) for message in _unindexed(path))
        return
    with closing(reader):
        yield from ((connection.topic, connection.msgtype) for connection in reader.connections)


def messages(path: Path, topic: str) -> Iterator[Message]:
    if (reader := _indexed(path)) is None:
        yield from (message for message in _unindexed(path) if message.topic == topic)
        return
    with closing(reader):
        try:
            for connection, time, data in reader.messages([c for c in reader.connections if c.topic == topic]):
                yield Message(topic, connection.msgtype, "ros1", time, data)
        except DAMAGE as error:
            raise PoemError(f"the bag is damaged ({error})") from error


def _indexed(path: Path) -> Reader | None:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise PoemError(f"not a ROS 1 bag: it does not begin with {MAGIC.decode().strip()!r}")
    reader = Reader(path)
    try:
        reader.open()
    except DAMAGE as error:
        if "encryption" in str(error):
            raise PoemError("the bag is encrypted; open it with: rosbag decrypt") from error
        return None
    return reader


def _unindexed(path: Path) -> Iterator[Message]:
    with path.open("rb") as file, suppress(*DAMAGE):
        file.seek(len(MAGIC))
        yield from _records(file, path.stat().st_size, {})
    raise CutShort


def _records(stream: BinaryIO, end: int, connections: dict[int, tuple[str, str]]) -> Iterator[Message]:
    while stream.tell() < end:
        header = Header.read(stream)
        operation = header.get_uint8("op")
        if operation == RecordType.CONNECTION:
            connections[header.get_uint32("conn")] = header.get_string("topic"), Header.read(stream).get_string("type")
            continue
        size, left = read_uint32(stream), end - stream.tell()
        if operation == RecordType.MSGDATA and size <= left:
            topic, kind = connections[header.get_uint32("conn")]
            yield Message(topic, kind, "ros1", header.get_time("time"), read_bytes(stream, size))
        elif operation != RecordType.CHUNK:
            stream.seek(size, io.SEEK_CUR)
        # The records of a plain chunk simply follow. A chunk's size stays zero until it is closed.
        elif (compression := header.get_string("compression")) != "none":
            chunk = expand_start(compression, stream.read(min(size or MAX_CHUNK_BYTES, left)))
            yield from _records(io.BytesIO(chunk), len(chunk), connections)
