"""MCAP files through the format's library: by their index if they have one, or else from start to end."""

import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from mcap import records
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.reader import SeekingReader
from mcap.stream_reader import StreamReader, breakup_chunk
from mcap.summary import Summary
from zstandard import ZstdError

from poem_runtime.clouds.failures import MALFORMED
from poem_runtime.errors import PoemError
from poem_runtime.recordings.container import CutShort, Message, expand_start

MAGIC = b"\x89MCAP0\r\n"
RECORD_PREFIX = 9  # the operation's byte and the length
MAX_CHUNK_BYTES = 1 << 28
DAMAGE = (McapError, ZstdError, *MALFORMED)


def topics(path: Path) -> Iterator[tuple[str, str]]:
    with path.open("rb") as file:
        if (summary := _summary(file)) is None:
            yield from ((message.topic, message.kind) for message in _in_file_order(file))
        else:
            yield from (_name_and_type(channel, summary.schemas) for channel in summary.channels.values())


def messages(path: Path, topic: str) -> Iterator[Message]:
    with path.open("rb") as file:
        if (summary := _summary(file)) is None:
            yield from (message for message in _in_file_order(file) if message.topic == topic)
            return
        try:
            file.seek(0)
            for _, channel, message in SeekingReader(file, validate_crcs=True).iter_messages([topic]):
                yield _message(message, channel, summary.schemas)
        except DAMAGE as error:
            raise PoemError(f"the recording is damaged ({error or type(error).__name__})") from error


def _summary(file: BinaryIO) -> Summary | None:
    """None without an index of chunks, where the library would sort all the messages in memory."""
    if file.read(len(MAGIC)) != MAGIC:
        raise PoemError("not an MCAP file: it does not begin with 'MCAP0'")
    file.seek(-len(MAGIC), io.SEEK_END)
    if file.read() == MAGIC:
        file.seek(0)
        with suppress(*DAMAGE, OSError):
            summary = SeekingReader(file).get_summary()
            return summary if summary and summary.chunk_indexes and summary.channels else None
    return None


def _name_and_type(channel: records.Channel, schemas: dict[int, records.Schema]) -> tuple[str, str]:
    return channel.topic, schemas[channel.schema_id].name if channel.schema_id in schemas else "no schema"


def _message(message: records.Message, channel: records.Channel, schemas: dict[int, records.Schema]) -> Message:
    return Message(*_name_and_type(channel, schemas), channel.message_encoding, message.log_time, message.data)


def _in_file_order(file: BinaryIO) -> Iterator[Message]:
    schemas: dict[int, records.Schema] = {}
    channels: dict[int, records.Channel] = {}
    for record in _records(file):
        if isinstance(record, records.Schema):
            schemas[record.id] = record
        elif isinstance(record, records.Channel):
            channels[record.id] = record
        elif isinstance(record, records.Message):
            yield _message(record, channels[record.channel_id], schemas)


def _records(file: BinaryIO) -> Iterator[records.McapRecord]:
    size = file.seek(0, io.SEEK_END)
    file.seek(read := 0)
    with suppress(*DAMAGE):
        for record in StreamReader(file, emit_chunks=True, record_size_limit=size).records:
            read = file.tell()
            yield from breakup_chunk(record, validate_crc=True) if isinstance(record, records.Chunk) else [record]
        return
    # The chunk in which the file ends may still begin with whole messages.
    file.seek(read)
    prefix = file.read(RECORD_PREFIX)
    if prefix[:1] == bytes([Opcode.CHUNK]) and int.from_bytes(prefix[1:], "little") > size - file.tell():
        with suppress(*DAMAGE):
            chunk = records.Chunk.read(ReadDataStream(io.BytesIO(file.read(min(size - read, MAX_CHUNK_BYTES)))))
            yield from StreamReader(io.BytesIO(expand_start(chunk.compression, chunk.data)), skip_magic=True).records
    raise CutShort
