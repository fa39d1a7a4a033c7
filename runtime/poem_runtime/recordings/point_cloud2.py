"""A sensor_msgs/PointCloud2 message as a cloud."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_typestore

from poem_runtime.clouds.cloud import Cloud, check_count, check_held, from_fields, keep_finite, unpack_colors
from poem_runtime.errors import PoemError
from poem_runtime.recordings.container import Message

TYPE_NAME = "sensor_msgs/msg/PointCloud2"
FIELD_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 8: "f8"}

_typestore = cache(get_typestore)


def decode(message: Message) -> Cloud:
    sweep: Any
    try:
        if message.encoding == "ros1":
            sweep = _typestore(Stores.ROS1_NOETIC).deserialize_ros1(message.data, TYPE_NAME)
        elif message.encoding == "cdr":
            sweep = _typestore(Stores.ROS2_HUMBLE).deserialize_cdr(message.data, TYPE_NAME)
        else:
            raise PoemError(f"its messages are encoded as {message.encoding[:20]}, not as ROS 1 or ROS 2 does it")
    except (SerdeError, AssertionError) as error:
        raise PoemError("the message is damaged") from error
    with np.errstate(all="ignore"):
        cloud = from_fields(unpack_colors(_fields(sweep)))
        # REP 103: z is up, except that in a camera's optical frame y points down.
        up = "-y" if "optical" in sweep.header.frame_id else "z"
        return keep_finite(replace(cloud, organised=sweep.height > 1, up=up))


def _fields(sweep: Any) -> dict[str, np.ndarray]:
    """Views of the message's bytes. Points and rows may both end in padding."""
    height, width, point_step = sweep.height, sweep.width, sweep.point_step
    if not height * width * point_step:
        raise PoemError("there are no points")
    check_count(height * width)
    check_held(height * width, len(sweep.data) // point_step)
    # Some drivers leave row_step at zero, or give that of the whole cloud.
    is_padded = height > 1 and width * point_step < sweep.row_step <= len(sweep.data) // height
    data = (
        sweep.data[: height * sweep.row_step].reshape(height, -1)[:, : width * point_step] if is_padded else sweep.data
    )
    points = data.reshape(-1)[: height * width * point_step].reshape(-1, point_step)
    fields: dict[str, np.ndarray] = {}
    for field in sweep.fields:
        if field.datatype in FIELD_TYPES:
            dtype = np.dtype((">" if sweep.is_bigendian else "<") + FIELD_TYPES[field.datatype])
            if field.offset + dtype.itemsize <= point_step:
                fields.setdefault(field.name.lower(), points[:, field.offset :][:, : dtype.itemsize].view(dtype)[:, 0])
    return fields
