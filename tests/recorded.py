"""Small recordings, as the libraries of each container write them."""

import numpy as np
from mcap.writer import CompressionType, IndexType
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

CLOUD_TYPE = "sensor_msgs/msg/PointCloud2"
START = 1_700_000_000 * 10**9
ROS1, ROS2 = get_typestore(Stores.ROS1_NOETIC), get_typestore(Stores.ROS2_HUMBLE)
# PCL's PointXYZI: padding lies between z and the intensity, and after it.
XYZI = np.dtype({"names": [*"xyz", "intensity"], "formats": ["<f4"] * 4, "offsets": [0, 4, 8, 16], "itemsize": 32})


def records_of(points):
    records = np.zeros(points.shape[:-1], XYZI)
    records["x"], records["y"], records["z"] = np.moveaxis(points, -1, 0)
    records["intensity"] = records["x"] + 1
    return records


def serialised(store, records, frame_id="lidar", row_padding=0):
    types, grid = store.types, np.atleast_2d(records)
    codes = {"u1": 2, "u2": 4, "u4": 6, "f4": 7, "f8": 8}
    fields = [
        types["sensor_msgs/msg/PointField"](name, offset, codes[dtype.str[1:]], 1)
        for name, (dtype, offset) in grid.dtype.fields.items()
    ]
    rows = np.pad(grid.view(np.uint8), [(0, 0), (0, row_padding)])
    header = types["std_msgs/msg/Header"](*[0] * (store is ROS1), types["builtin_interfaces/msg/Time"](1, 0), frame_id)
    big_endian = grid.dtype[0].str[0] == ">"
    message = types[CLOUD_TYPE](
        header, *grid.shape, fields, big_endian, grid.itemsize, rows.shape[1], rows.ravel(), False
    )
    return bytes((store.serialize_ros1 if store is ROS1 else store.serialize_cdr)(message, CLOUD_TYPE))


def recording_of(folder, kind, frames, topics=("/points",), **layout):
    """`kind` is a container and perhaps its compression. Frames are a tenth of a second apart, among other messages."""
    container, _, option = kind.partition(" ")
    store = ROS1 if container == "bag" or option == "ros1" else ROS2
    types = dict.fromkeys(topics, CLOUD_TYPE) | {"/status": "std_msgs/msg/Empty"}
    messages = [
        (topic, START + number * 10**8, serialised(store, frame, **layout) if topic in topics else bytes(5))
        for number, frame in enumerate(frames)
        for topic in types
    ]
    if container == "mcap":
        return _write_mcap(folder / "drive.mcap", option, types, messages)
    if container == "bag":
        writer = rosbag1.Writer(path := folder / "drive.bag")
        writer.chunk_threshold = 20_000
        if option:
            writer.set_compression(writer.CompressionFormat[option.upper()])
    else:
        plugin = rosbag2.StoragePlugin[container.removeprefix("ros2-").upper()]
        writer = rosbag2.Writer(path := folder / "drive", version=9, storage_plugin=plugin)
        if option:
            writer.set_compression(rosbag2.CompressionMode[option.upper()], rosbag2.CompressionFormat.ZSTD)
    with writer:
        connections = {topic: writer.add_connection(topic, kind, typestore=store) for topic, kind in types.items()}
        for topic, time, data in messages:
            writer.write(connections[topic], time, data)
    return path


def _write_mcap(path, option, types, messages):
    settings = {
        "plain": {"compression": CompressionType.NONE, "chunk_size": 1 << 20},
        "lz4": {"compression": CompressionType.LZ4},
        "unchunked": {"use_chunking": False, "index_types": IndexType.NONE},
    }
    with path.open("wb") as file:
        writer = McapWriter(file, **{"chunk_size": 20_000} | settings.get(option, {}))
        writer.start()
        encoding = "ros1" if option == "ros1" else "cdr"
        schemas = {kind: writer.register_schema(kind, "", b"") for kind in types.values()}
        channels = {topic: writer.register_channel(topic, encoding, schemas[kind]) for topic, kind in types.items()}
        for topic, time, data in messages:
            writer.add_message(channels[topic], time, data, time)
        writer.finish()
    return path
