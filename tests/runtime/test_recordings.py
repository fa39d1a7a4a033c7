import shutil
import sqlite3
import tracemalloc

import numpy as np
import pytest

from poem_runtime import PoemError, read_cloud, read_recording
from recorded import START, recording_of, records_of

SWEEPS = np.random.default_rng(0).normal(size=(12, 300, 3)).astype(np.float32)
FRAMES = records_of(SWEEPS)
BAGS = ["bag", "bag bz2", "bag lz4"]
MCAPS = ["mcap", "mcap ros1", "mcap plain", "mcap lz4", "mcap unchunked"]
FOLDERS = [
    "ros2-sqlite3",
    "ros2-sqlite3 message",
    "ros2-sqlite3 file",
    "ros2-mcap",
    "ros2-mcap storage",
    "ros2-mcap file",
]


def points_of(recording):
    return np.array([frame.cloud.points for frame in recording]).reshape(-1, 300, 3)


@pytest.mark.parametrize("kind", BAGS + MCAPS + FOLDERS)
def test_every_container_gives_its_frames(tmp_path, kind):
    recording = read_recording(recording_of(tmp_path, kind, FRAMES))
    np.testing.assert_array_equal(points_of(recording), SWEEPS)
    assert (recording.topic, recording.cut_short) == ("/points", False)
    last = list(recording)[-1]
    assert (last.index, last.time) == (11, pytest.approx(START / 1e9 + 1.1, abs=1e-6))
    np.testing.assert_array_equal(last.cloud.intensity, SWEEPS[-1, :, 0] + 1)


@pytest.mark.parametrize("kind", [*BAGS, *MCAPS, "ros2-sqlite3", "ros2-mcap"])
def test_a_recording_cut_anywhere_gives_the_frames_before_the_cut(tmp_path, kind):
    path = recording_of(tmp_path, kind, FRAMES)
    file = next(path.glob("drive*")) if path.is_dir() else path
    whole = file.read_bytes()
    counts = []
    for share in (0.4, 0.55, 0.7, 0.85, 0.9999):
        file.write_bytes(whole[: int(share * len(whole))])
        found = points_of(recording := read_recording(path))
        np.testing.assert_array_equal(found, SWEEPS[: len(found)])
        assert recording.cut_short
        counts.append(len(found))
    assert counts == sorted(counts) and 0 < counts[0] < 6 and counts[-1] >= 11
    file.write_bytes(whole[:200])
    with pytest.raises(PoemError, match="cut short"):
        read_recording(file)


def test_a_ros1_bag_that_is_still_being_written(tmp_path):
    content = bytearray(recording_of(tmp_path, "bag", FRAMES[:2]).read_bytes())
    index = content.index(b"index_pos=") + len(b"index_pos=")
    chunk = 13 + 4096
    size = chunk + 4 + int.from_bytes(content[chunk : chunk + 4], "little")
    end = size + 4 + int.from_bytes(content[size : size + 4], "little")
    content[index : index + 8], content[size : size + 4] = bytes(8), bytes(4)
    (tmp_path / "drive.bag.active").write_bytes(content[:end])
    np.testing.assert_array_equal(points_of(read_recording(tmp_path / "drive.bag.active")), SWEEPS[:2])


def test_a_ros2_folder_of_many_files_whose_recorder_was_killed(tmp_path):
    (folder := tmp_path / "run").mkdir()
    for number in range(11):
        recording_of(tmp_path, "mcap", FRAMES[number : number + 1]).rename(folder / f"run_{number}.mcap")
    (folder / "run_11.mcap").touch()
    np.testing.assert_array_equal(points_of(recording := read_recording(folder)), SWEEPS[:11])
    assert recording.cut_short


def test_messages_left_in_sqlites_log_are_read(tmp_path):
    database = sqlite3.connect(recording_of(tmp_path, "ros2-sqlite3", FRAMES[:1]) / "drive.db3", isolation_level=None)
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("INSERT INTO messages SELECT id + 10, topic_id, timestamp + 10, data FROM messages")
    shutil.copytree(tmp_path / "drive", tmp_path / "what? #1")
    database.close()
    assert len(list(read_recording(tmp_path / "what? #1"))) == 2


def test_damage_inside_a_closed_recording_is_an_error(tmp_path):
    content = bytearray((path := recording_of(tmp_path, "mcap lz4", FRAMES)).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 400] = bytes(400)
    path.write_bytes(content)
    with pytest.raises(PoemError, match="damaged"):
        points_of(read_recording(path))


@pytest.mark.parametrize("kind", ["bag", "mcap", "ros2-sqlite3"])
def test_several_topics_are_listed_until_one_is_chosen(tmp_path, kind):
    path = recording_of(tmp_path, kind, FRAMES[:2], topics=("/front", "/rear"))
    for topic, cause in ((None, "2 PointCloud2 topics"), ("/status", "not one of")):
        with pytest.raises(PoemError, match=f"{cause}.*--topic: /front, /rear"):
            read_recording(path, topic)
    assert [frame.message.topic for frame in read_recording(path, "rear")] == ["/rear"] * 2


def test_what_is_no_recording_of_clouds(tmp_path):
    with pytest.raises(PoemError, match=r"no PointCloud2 topic; its topics are /status \(std_msgs"):
        read_recording(path := recording_of(tmp_path, "bag", FRAMES, topics=()))
    with pytest.raises(PoemError, match="use read_recording"):
        read_cloud(path)
    for name, cause in (("a.bag", "not a ROS 1 bag"), ("a.mcap", "not an MCAP"), ("a.db3", "no SQLite")):
        (tmp_path / name).write_text("1 2 3\n")
        with pytest.raises(PoemError, match=cause):
            read_recording(tmp_path / name)


@pytest.mark.parametrize("order", "<>")
def test_a_cameras_grid_with_padded_rows_and_packed_colours(tmp_path, order):
    grid = np.zeros((2, 3), [("rgb", f"{order}u4"), ("ring", "u1"), *((axis, f"{order}f8") for axis in "zyx")])
    grid["x"], grid["z"], grid["rgb"] = [[1, 2, np.nan], [4, 5, 6]], 9, 0x010203
    (frame,) = read_recording(
        recording_of(tmp_path, "mcap", [grid], frame_id="camera_depth_optical_frame", row_padding=7)
    )
    cloud = frame.cloud
    assert cloud.points.tolist() == [[x, 0, 9] for x in (1, 2, 4, 5, 6)]
    assert (cloud.colors[0].tolist(), cloud.up, cloud.organised, cloud.non_finite) == ([1, 2, 3], "-y", True, 1)


@pytest.mark.parametrize("kind", ["bag", "mcap lz4", "mcap unchunked", "ros2-sqlite3"])
def test_memory_does_not_grow_with_the_recording(tmp_path, kind):
    frame = records_of(np.tile(SWEEPS[0], (10, 1)))
    recording = read_recording(recording_of(tmp_path, kind, [frame] * 100))
    assert len(next(iter(recording)).cloud) == 3000
    tracemalloc.start()
    count = sum(len(frame.cloud) for frame in recording)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 300_000 and peak < 20 * frame.nbytes


def test_a_real_drive_is_the_same_in_three_containers(shared):
    paths = [shared / "scenes" / "recordings" / f"ouster_os1{end}" for end in (".bag", "_ros1.mcap", "_ros2")]
    first, *others = (np.array([frame.cloud.points for frame in read_recording(path)]) for path in paths)
    assert first.shape == (2, 64 * 2048, 3)
    assert all(45_000 < returns < 46_500 for returns in first.any(2).sum(1))
    for other in others:
        np.testing.assert_array_equal(other, first)
