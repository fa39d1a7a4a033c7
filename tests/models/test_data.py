import json
import os

import h5py
import numpy as np
import pytest

from poem_models.data import files, load
from poem_runtime import PoemError, read_cloud
from poem_runtime.preparation.preprocess import normalise

POINTS = np.random.default_rng(0).uniform(-1, 1, (20, 32, 3)).astype(np.float32)
LABELS = np.arange(20) % 2
Y_TO_Z = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


def assert_same_points(found, expected):
    """Equal but for the order of each cloud's points."""
    found, expected = (np.take_along_axis(x, x[..., :1].argsort(-2), -2) for x in (found, expected))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def write_clouds(root, pattern):
    for number, (cloud, label) in enumerate(zip(POINTS, LABELS, strict=True)):
        path = root / pattern.format(name=("cup", "mug")[label], split="test" if number < 4 else "train")
        path.mkdir(parents=True, exist_ok=True)
        np.savetxt(path / f"{number:02}.xyz", cloud) if number % 3 else np.save(path / f"{number:02}.npy", cloud)
    return root


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def test_generated_shapes_are_repeatable_and_their_parts_belong_to_their_category():
    first, again = (load("shapes", "val", 64, "segment") for _ in range(2))
    np.testing.assert_array_equal(first.points, again.points)
    assert (first.parts // 2 == first.labels[:, None]).all()
    assert load("shapes", "val", 64).description.labels == first.description.categories


def test_validation_is_a_stratified_cut_of_the_training_file(tmp_path):
    np.savez(tmp_path / "toys_train.npz", points=POINTS, labels=LABELS, class_names=["cup", "mug"])
    np.savez(tmp_path / "toys_test.npz", points=POINTS[:3], labels=LABELS[:3], class_names=["cup", "mug"])
    train, val = (load(tmp_path / "toys_test.npz", split, 32) for split in ("train", "val"))
    assert sorted(val.labels) == [0, 1]
    widest = np.concatenate([train.points, val.points])[..., 0].max(1)
    np.testing.assert_allclose(sorted(widest), sorted(normalise(POINTS)[..., 0].max(1)), atol=1e-6)
    assert [len(load(tmp_path / name, None, 8)) for name in ("toys_train.npz", "toys_test.npz", "")] == [20, 3, 3]


def test_scenes_with_colours(tmp_path):
    points, parts = np.concatenate([POINTS, abs(POINTS) % 1], -1), (POINTS[..., 2] > 0).astype(int)
    np.savez(tmp_path / "rooms.npz", points=points, parts=parts, class_names=["floor", "roof"], channels=["colors"])
    rooms = load(tmp_path / "rooms.npz", None, 32, "segment", normalisation="none")
    assert_same_points(rooms.points, points)
    np.testing.assert_array_equal(rooms.parts, rooms.points[..., 2] > 0)
    assert (rooms.description.categories, rooms.description.preprocessing.channels) == ((), ("colors",))
    assert load(tmp_path / "rooms.npz", None, 32, "segment", channels=()).points.shape == (20, 32, 3)


@pytest.mark.parametrize("pattern", ["{name}/{split}", "{split}/{name}"])
def test_a_folder_for_each_class_with_splits(tmp_path, pattern):
    test = load(write_clouds(tmp_path, pattern), "test", 32, up="y")
    assert_same_points(test.points, normalise(POINTS[[0, 2, 1, 3]]) @ Y_TO_Z)
    assert (test.labels.tolist(), test.description.labels) == ([0, 0, 1, 1], ("cup", "mug"))
    assert (test.description.preprocessing.up, test.description.preprocessing.scan_up) == ("z", "y")
    assert (test.scanned, len(load(tmp_path, "trainval", 32))) == (True, 16)


def test_an_undivided_folder_has_no_test_split(tmp_path):
    write_clouds(tmp_path, "{name}")
    assert [len(load(tmp_path, split, 8)) for split in ("train", "val", None)] == [18, 2, 20]
    with pytest.raises(PoemError, match="no test split"):
        load(tmp_path, "test")


def test_the_cache_is_used_until_a_file_changes(tmp_path, monkeypatch):
    root, reads = write_clouds(tmp_path / "set", "{name}"), []
    monkeypatch.setattr(files, "read_cloud", lambda path, _: reads.append(path) or read_cloud(path))
    first = load(root, None, 32)
    np.testing.assert_array_equal(load(root, None, 32).points, first.points)
    assert len(reads) == 20

    changed = root / "cup" / "00.npy"
    before = changed.stat()
    np.save(changed, -POINTS[0])
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_same_points(load(root, None, 32).points[0], -first.points[0])
    changed.unlink()
    (cache,) = (tmp_path / ".cache").rglob("*.npz")
    assert len(load(root, None, 32)) == 19
    cache.write_bytes(b"damaged")
    assert len(load(root, None, 32)) == 19


def test_modelnet_hdf5_shards(tmp_path):
    for name, rows in (("train0", slice(0, 8)), ("train1", slice(8, 16)), ("test0", slice(16, 20))):
        arrays = {"data": POINTS[rows], "normal": -POINTS[rows], "label": LABELS[rows, None].astype(np.uint8)}
        write_hdf5(tmp_path / f"ply_data_{name}.h5", **arrays)
    (tmp_path / "shape_names.txt").write_text("airplane\r\nbathtub\r\n")
    train = load(tmp_path, "trainval", 32, channels=["normals"])
    assert_same_points(train.points, np.concatenate([normalise(POINTS) @ Y_TO_Z, -POINTS @ Y_TO_Z], -1)[:16])
    assert (train.description.labels, train.description.preprocessing.scan_up) == (("airplane", "bathtub"), "z")


def test_shapenet_hdf5(tmp_path):
    write_hdf5(tmp_path / "test0.h5", data=POINTS, label=np.full((20, 1), 15), seg=np.full((20, 32), 49))
    test = load(tmp_path, "test", 8, "segment")
    assert (test.description.labels[test.parts[0, 0]], test.description.categories[test.labels[0]]) == (
        "table_2",
        "table",
    )


def test_scan_object_variants_are_kept_apart(tmp_path):
    for variant, count in (("", 4), ("_augmentedrot_scale75", 20)):
        for split in ("training", "test"):
            write_hdf5(tmp_path / f"{split}_objectdataset{variant}.h5", data=POINTS[:count], label=LABELS[:count])
    with pytest.raises(PoemError, match="2 variants"):
        load(tmp_path, "test")
    test = load(tmp_path / "training_objectdataset.h5", "test", 8)
    assert (len(test), test.description.labels[:2]) == (4, ("bag", "bin"))


@pytest.mark.parametrize("with_normals", [False, True])
def test_both_shapenet_layouts_number_parts_alike(tmp_path, with_normals):
    for folder in ("train_test_split", "03797390/points", "03797390/points_label"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "synsetoffset2category.txt").write_text("Airplane\t02691156\nMug\t03797390\n")
    (tmp_path / "train_test_split/shuffled_test_file_list.json").write_text(json.dumps(["shape_data/03797390/a"]))
    second = POINTS[0, :, 0] > 0
    if with_normals:
        np.savetxt(tmp_path / "03797390/a.txt", np.column_stack([POINTS[0], np.tile([0, 0, 1], (32, 1)), 36 + second]))
    else:
        np.savetxt(tmp_path / "03797390/points/a.pts", POINTS[0])
        np.savetxt(tmp_path / "03797390/points_label/a.seg", 1 + second, "%d")
    test = load(tmp_path, "test", 32, "segment", channels=["normals"] * with_normals)
    assert (test.labels.tolist(), test.scanned) == ([11], False)
    assert test.parts[0, test.points[0, :, 0].argsort()].tolist() == sorted(36 + second)
    assert test.points.shape == (1, 32, 3 + 3 * with_normals)


BAD_ARRAYS = [
    ({"labels": LABELS}, "no array 'points'"),
    ({"points": POINTS}, "no array 'labels'"),
    ({"points": POINTS[0], "labels": LABELS}, "shape"),
    ({"points": POINTS, "labels": LABELS[:5]}, "labels of shape"),
    ({"points": POINTS, "labels": LABELS, "class_names": ["one"]}, "from 0 to 0"),
    ({"points": POINTS * np.nan, "labels": LABELS}, "cloud 0: .*missing returns"),
    ({"points": np.array([{}]), "labels": LABELS}, "Object arrays"),
]


@pytest.mark.parametrize("arrays, cause", BAD_ARRAYS)
def test_bad_arrays_are_named(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(PoemError, match=f"a.npz: .*{cause}"):
        load(tmp_path / "a.npz")


def test_bad_files_are_named(tmp_path):
    for name in ("a_test.npz", "a_test.h5", "a.zip"):
        (tmp_path / name).write_bytes(b"something else")
        with pytest.raises(PoemError, match=f"{name}.* not a"):
            load(tmp_path / name)
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("data", (10**7, 2048, 3), "f4")
    with pytest.raises(PoemError, match="limit"):
        load(tmp_path / "huge.h5")
    (write_clouds(tmp_path / "set", "{name}") / "cup" / "broken.ply").touch()
    with pytest.raises(PoemError, match=r"broken\.ply: the file is empty"):
        load(tmp_path / "set")


@pytest.mark.parametrize(
    "name, task, counts",
    [
        ("ModelNet10", "classify", [9, 6]),
        ("shapenetcore_partanno_segmentation_benchmark_v0", "segment", [9, 3]),
        ("shapenetcore_partanno_segmentation_benchmark_v0_normal", "segment", [3, 1]),
        ("sydney-urban-objects-dataset", "classify", [9, 3]),
    ],
)
def test_samples_of_the_original_downloads(shared, name, task, counts):
    assert [len(load(shared / "data/native" / name, split, 64, task)) for split in ("trainval", "test")] == counts


def test_raw_sydney_scans_stand_as_the_compact_ones_do(shared):
    raw = load(shared / "data/native/sydney-urban-objects-dataset", "trainval")
    first = (shared / "data/native/sydney-urban-objects-dataset/folds/fold0.txt").read_text().split()[0]
    position = np.load(shared / "data/sydney_train.npz")["ids"].tolist().index(first.removesuffix(".bin"))
    compact = load(shared / "data/sydney_train.npz").points[position]
    assert np.linalg.norm(raw.points[0][:, None] - compact, axis=-1).min(1).max() < 0.05


def test_sydneys_compact_scans_keep_their_size_in_metres(shared):
    folder = shared / "data/native/sydney-urban-objects-dataset"
    first = (folder / "folds/fold0.txt").read_text().split()[1]
    position = np.load(shared / "data/sydney_train.npz")["ids"].tolist().index(first.removesuffix(".bin"))
    compact = load(shared / "data/sydney_train.npz", normalisation="centre")
    raw = read_cloud(folder / "objects" / first).points
    np.testing.assert_allclose(np.ptp(compact.points[position], axis=0), np.ptp(raw, axis=0), atol=0.05)
    assert compact.scanned and compact.counts[position] == len(np.unique(compact.points[position], axis=0))


def test_channel_scales_come_from_the_training_clouds_alone(tmp_path):
    channels = np.random.default_rng(0).uniform(0, [255, 255, 255, 3000], (20, 32, 4))
    points = np.concatenate([POINTS, channels], -1)
    points[0, 0, 6] = 60_000
    for split, factor in (("train", 1), ("test", [1] * 6 + [0.25])):
        np.savez(tmp_path / f"a_{split}.npz", points=points * factor, labels=LABELS, channels=["colors", "intensity"])
    test = load(tmp_path, "test", 32)
    assert test.description.preprocessing.scales == (255, 4096)
    np.testing.assert_allclose(
        np.sort(test.points[..., 3:], 1), np.sort(points[..., 3:], 1) / [255, 255, 255, 16384], 1e-6
    )
