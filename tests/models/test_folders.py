"""Which folder is a class, which a split, and which neither."""

import numpy as np
import pytest

from poem_models import data
from poem_runtime import PoemError

CLOUD = np.random.default_rng(0).normal(size=(32, 3))


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "set").mkdir()
    return tmp_path / "set"


def lay_out(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(root / name, CLOUD)


def classes_of(path, split=None):
    loaded = data.load(path, split, points=32)
    return [loaded.description.labels[label] for label in loaded.labels]


@pytest.mark.parametrize(
    "names, training, scored",
    [
        ("car/a.xyz train/a.xyz", ["car", "train"], ["car", "train"]),
        ("car/x/a.xyz train/y/a.xyz", ["car", "train"], ["car", "train"]),
        ("car/train/a.xyz train/train/a.xyz train/test/b.xyz", ["car", "train"], ["train"]),
        ("train/car/a.xyz train/train/a.xyz test/train/b.xyz", ["car", "train"], ["train"]),
        ("car/a.xyz plate/license_plate_0.xyz", ["car", "plate"], ["car", "plate"]),
    ],
)
def test_names_that_look_like_splits_or_notes(root, names, training, scored):
    lay_out(root, names)
    assert (classes_of(root, "trainval"), classes_of(root)) == (training, scored)


def test_classes_that_are_numbers_sort_as_numbers(root):
    lay_out(root, "0/a.xyz 1/a.xyz 10/a.xyz 2/a.xyz")
    assert data.load(root, points=32).description.labels == ("0", "1", "2", "10")


@pytest.mark.parametrize(
    "names, cause",
    [
        ("mine/car/a.xyz mine/bus/a.xyz", "such as .*mine"),
        ("mine/train/car/a.xyz mine/test/car/a.xyz", "such as .*mine"),
        ("mine/car/train/a.xyz mine/car/test/a.xyz other/a.xyz", "such as .*mine"),
        ("mine/train/car/a.xyz mine/test/car/a.xyz other/train/bus/a.xyz", "such as .*mine"),
        ("train/a.xyz test/a.xyz", "no class's folder"),
        ("train/car/a.xyz test/car/a.xyz spare/a.xyz", "in no train, val or test folder"),
        ("Area_1/office/Annotations/chair_1.txt Area_2/office/office.txt", "not classes"),
    ],
)
def test_folders_that_are_not_classes(root, names, cause):
    lay_out(root, names)
    with pytest.raises(PoemError, match=cause):
        data.load(root, points=32)


def test_splits_listed_in_text_files(root):
    lay_out(root, "car/car_1.txt car/car_2.txt bus/bus_1.txt bus/bus_2.txt")
    (root / "test.txt").write_text("bus\\bus_2.txt 0\r\n\r\n")
    assert (classes_of(root, "trainval"), classes_of(root)) == (["bus", "car", "car"], ["bus"])
    lists = {"small_train": "car_1", "small_test": "car_2", "leaky_train": "car_1", "leaky_test": "car_1"}
    for name, text in lists.items():
        (root / f"{name}.txt").write_text(text)
    assert classes_of(root / "small_test.txt") == ["car"]
    for path, cause in ((root, "3 variants"), (root / "leaky_test.txt", "listed in both")):
        with pytest.raises(PoemError, match=cause):
            data.load(path, points=32)


def test_columns_reach_the_files_and_the_cache(root):
    lay_out(root, "car/a.xyz bus/a.xyz")
    plain, swapped = (data.load(root, points=32, columns=columns).points[0] for columns in (None, "y,x,z"))
    np.testing.assert_allclose(np.sort(swapped[:, [1, 0, 2]], 0), np.sort(plain, 0), atol=1e-6)


def test_the_resampled_modelnet_keeps_its_test_clouds_apart(shared):
    path = shared / "cases" / "modelnet40_normal_resampled"
    assert [len(classes_of(path, split)) for split in ("trainval", "test")] == [20, 6]
    heights = data.load(path, points=32).points[0, :, 2]
    ys = np.loadtxt(path / "chair" / "chair_0011.txt", delimiter=",")[:, 1]
    assert np.corrcoef(np.sort(heights), np.sort(ys))[0, 1] == pytest.approx(1)
