"""Networks for objects, trained on labelled scans and run over whole ones."""

import numpy as np
import pytest

import poem_models
from poem_models.evaluation import Runnable, evaluate
from poem_models.training.blocks import holds_scenes
from scene_files import las_file, town


def test_pointnet_learns_from_tiles_and_labels_a_larger_scan(tmp_path):
    for seed, name in enumerate(("train/a_1.las", "train/b_1.las", "train/c_1.las")):
        points, codes = town(12_000, 100, seed)
        las_file(tmp_path / name, points, np.where(np.arange(12_000) % 50, codes, 64))
    las_file(tmp_path / "test/new.las", *town(30_000, 160, 9))
    settings = {"epochs": 6, "points": 64, "first_points": 64, "batch": 16, "progress": False}
    net = poem_models.train("pointnet-lite", tmp_path, binary=False, reading={"ignore": [64]}, **settings)
    scene = net.description.scene
    assert (scene.frame, scene.grid, scene.codes, net.description.labels) == (
        "blocks",
        16,
        (2, 6),
        ("ground", "building"),
    )
    scores = evaluate(Runnable.of_module(net), tmp_path)
    # Calling everything ground would score 0.8 and 0.4.
    assert scores["scan_points"] == 30_000 and scores["accuracy"] > 0.93 and scores["miou"] > 0.8


def test_folders_of_classes_are_not_scenes(tmp_path):
    for name in ("car/1.las", "train/1.las"):
        las_file(tmp_path / name, *town(20))
    assert not holds_scenes(tmp_path, None) and not holds_scenes("shapes", "segment")
    assert holds_scenes(tmp_path / "car", None) and not holds_scenes(tmp_path / "car", "classify")


@pytest.mark.parametrize(("network", "folder"), [("dgcnn", "indoor3d_sem_seg_hdf5_data"), ("pointnet2", "s3dis")])
def test_s3dis_trains_in_blocks_of_a_metre(shared, monkeypatch, network, folder):
    monkeypatch.setattr("poem_models.training.blocks._FEWEST_POINTS", 2)
    path = shared / "cases" / folder
    net = poem_models.train(network, path, epochs=1, points=32, batch=4, validation=False, progress=False)
    assert (net.description.scene.grid, net.description.preprocessing.channels) == (1, ("colors",))
    assert evaluate(Runnable.of_module(net), path)["scan_points"] == 192
