"""ROS 2 bags: a folder of MCAP or SQLite files, or one such file. Files or messages may be compressed."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from ruamel.yaml import YAML, YAMLError
from zstandard import ZstdDecompressor, ZstdError

from poem_runtime.clouds.formats import RECORDING_NAME
from poem_runtime.errors import PoemError
from poem_runtime.recordings import mcap_storage, sqlite_storage
from poem_runtime.recordings.container import Container, CutShort, Message, expand_start

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"  # no CDR message begins so
Found = TypeVar("Found")


def topics(path: Path) -> Iterator[tuple[str, str]]:
    if metadata := _metadata(path):
        listed = (entry["topic_metadata"] for entry in metadata["topics_with_message_count"])
        return ((topic["name"], topic["type"]) for topic in listed)
    return _from_each_file(path, lambda storage, file: storage.topics(file))


def messages(path: Path, topic: str) -> Iterator[Message]:
    try:
        for message in _from_each_file(path, lambda storage, file: storage.messages(file, topic)):
            is_compressed = message.encoding == "cdr" and message.data.startswith(ZSTD_MAGIC)
            yield message._replace(data=expand_start("zstd", message.data)) if is_compressed else message
    except ZstdError as error:
        raise PoemError(f"a compressed message is damaged ({error})") from error


def _metadata(path: Path) -> dict | None:
    """The recorder writes it last, so a bag that was never closed has none."""
    if not (listing := path / "metadata.yaml").is_file():
        return None
    try:
        return (YAML(typ="safe").load(listing) or {}).get("rosbag2_bagfile_information")
    except (YAMLError, AttributeError):
        return None


def _from_each_file(path: Path, read: Callable[[Container, Path], Iterator[Found]]) -> Iterator[Found]:
    files, is_whole = [path], True
    if metadata := _metadata(path):
        files = [path / Path(name).name for name in metadata["relative_file_paths"]]
    elif path.is_dir():
        # Files are numbered without leading zeros.
        found = (file for file in path.iterdir() if RECORDING_NAME.fullmatch(file.name) and file.name[0] != ".")
        files, is_whole = sorted(found, key=lambda file: (len(file.name.partition(".")[0]), file.name)), False
    for file in files:
        try:
            if not (file.is_file() and file.stat().st_size):
                raise CutShort
            with _expanded(file) as plain:
                yield from read(mcap_storage if plain.suffix.lower() == ".mcap" else sqlite_storage, plain)
        except CutShort:
            is_whole = False
    if not is_whole:
        raise CutShort


@contextmanager
def _expanded(file: Path) -> Iterator[Path]:
    if file.suffix.lower() != ".zstd":
        yield file
        return
    with tempfile.TemporaryDirectory(prefix="poem-") as folder:
        with file.open("rb") as packed, (plain := Path(folder, file.stem)).open("wb") as written:
            try:
                ZstdDecompressor().copy_stream(packed, written)
            except ZstdError as error:
                raise PoemError(f"{file.name} is damaged ({error})") from error
        yield plain
