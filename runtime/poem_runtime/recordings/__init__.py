"""ROS 1 bags, ROS 2 bags and MCAP files, a frame at a time. Their libraries are imported only when they are needed."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path

from poem_runtime.clouds.cloud import Cloud
from poem_runtime.clouds.failures import explained
from poem_runtime.clouds.formats import check_signature, is_recording
from poem_runtime.errors import PoemError
from poem_runtime.recordings.container import Container, CutShort, Message

__all__ = ["Frame", "Recording", "read_recording"]

CLOUD_TYPES = ("sensor_msgs/PointCloud2", "sensor_msgs/msg/PointCloud2")
KIND, EXTRA = "ROS", "recordings"


@dataclass(frozen=True, eq=False)
class Frame:
    """One message. It is decoded when `cloud` is first used, so a bad frame does not end the recording."""

    name: str  # for messages: the recording and the index
    index: int
    time: float  # when it was recorded, in seconds since 1970
    message: Message = field(repr=False)

    @cached_property
    def cloud(self) -> Cloud:
        with explained(self.name, KIND, EXTRA):
            from poem_runtime.recordings.point_cloud2 import decode

            return decode(self.message)


class Recording:
    """Iterate over it for the frames of one topic. Once they are through, `cut_short` says if its end was missing."""

    def __init__(self, path: Path, container: Container, topic: str) -> None:
        self.path = path
        self.topic = topic
        self.cut_short = False
        self._container = container

    def __iter__(self) -> Iterator[Frame]:
        with explained(self.path, KIND, EXTRA):
            try:
                for index, message in enumerate(self._container.messages(self.path, self.topic)):
                    yield Frame(f"{self.path} frame {index}", index, message.nanoseconds / 1e9, message)
            except CutShort:
                self.cut_short = True


def read_recording(path: str | os.PathLike[str], topic: str | None = None) -> Recording:
    """Open a `.bag`, an `.mcap`, a `.db3` or a ROS 2 bag's folder. `topic` is needed if several hold clouds."""
    path = Path(path)
    with explained(path, KIND, EXTRA):
        path.stat()
        if not is_recording(path) or not (path.is_dir() or path.is_file()):
            raise PoemError("not a recording; expected a .bag, .mcap or .db3 file, or the folder of a ROS 2 bag")
        if path.is_file():
            check_signature(path)
        is_ros1 = path.is_file() and path.suffix.lower() in (".bag", ".active")
        container: Container = import_module(f"{__name__}.{'ros1' if is_ros1 else 'ros2'}")
        types: dict[str, str] = {}
        ending = ", as far as it goes: it was cut short"
        with suppress(CutShort):
            types.update(container.topics(path))
            ending = ""
        return Recording(path, container, _choose_topic(types, topic, ending))


def _choose_topic(types: dict[str, str], wanted: str | None, ending: str) -> str:
    clouds = sorted(name for name, kind in types.items() if kind in CLOUD_TYPES)
    if not clouds:
        others = ", ".join(f"{name} ({kind})" for name, kind in sorted(types.items()))[:300]
        raise PoemError(f"it has no PointCloud2 topic{ending}" + (f"; its topics are {others}" if others else ""))
    chosen = [name for name in clouds if wanted is None or name.lstrip("/") == wanted.lstrip("/")]
    if len(chosen) == 1 or wanted in chosen:
        return wanted if wanted in chosen else chosen[0]
    problem = f"it has {len(clouds)} PointCloud2 topics" if chosen else f"{wanted} is not one of its PointCloud2 topics"
    raise PoemError(f"{problem}; choose with --topic: {', '.join(clouds)}")
