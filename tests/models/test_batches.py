"""Augmentation, and the fitting of confidence."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial import cKDTree

import poem_models
from poem_models import checkpoint, data
from poem_models.recipe import Recipe
from poem_models.training import scanning
from poem_models.training.batches import Batches
from poem_models.training.confidence import calibration_for

STILL = {"stretch": 0, "shift": 0}


def drawn(split, clouds=64, **settings):
    net = poem_models.create("poemnet-tiny", len(split.description.labels), split.description.task)
    batches = Batches(split, net, Recipe(**settings), torch.device("cpu"))
    return batches.draw(np.arange(clouds), split.points.shape[1], np.random.default_rng(0), augment=True, views=True)


@pytest.fixture(scope="module")
def shapes():
    return data.load("shapes", "test", 256)


def distinct(cloud):
    return len(np.unique(cloud, axis=0))


@pytest.mark.parametrize("kind", ["scans", "sparse"])
def test_thinned_clouds_are_as_the_input_pipeline_would_give_them(shapes, kind):
    counts = []
    for cloud in drawn(shapes, **STILL, fewest_points=32, **{kind: 1}).points.numpy():
        counts.append(count := distinct(cloud))
        np.testing.assert_array_equal(cloud, np.resize(cloud[:count], cloud.shape))
        np.testing.assert_allclose(cloud[:count].mean(0), 0, atol=1e-5)
        assert np.linalg.norm(cloud, axis=1).max() == pytest.approx(1, abs=1e-5)
    assert 32 <= min(counts) < 48 and max(counts) > 128


def test_a_scanner_sees_one_side():
    rng = np.random.default_rng(0)
    ball = rng.standard_normal((1000, 3)).astype(np.float32)
    ball /= np.linalg.norm(ball, axis=1, keepdims=True)
    views = [scanning.scanned(ball, 200, rng) for _ in range(50)]
    assert np.median([np.linalg.norm(ball[rows].mean(0)) for rows, _ in views]) > 0.3
    assert all(np.median(np.abs(measured - ball[rows])) < 0.02 for rows, measured in views)


def test_each_point_keeps_its_label():
    split = data.load("shapes", "test", 256, "segment")
    split = replace(
        split,
        description=replace(
            split.description, preprocessing=replace(split.description.preprocessing, normalisation="none")
        ),
    )
    batch = drawn(split, 8, **STILL, sparse=1, fewest_points=32)
    for cloud, parts, points, target in zip(split.points, split.parts, batch.points, batch.target, strict=False):
        gaps, rows = cKDTree(cloud).query(points)
        assert gaps.max() < 1e-6 and np.array_equal(parts[rows], target)


def test_a_mixture_has_each_class_in_the_share_of_its_points(shapes):
    split = shapes.select(np.random.default_rng(0).permutation(len(shapes)))
    batch = drawn(split, 16, **STILL, mix=0.5)
    np.testing.assert_allclose(batch.shares.sum(1), 1, rtol=1e-6)
    mixed = [place for place in range(8) if split.labels[place] != split.labels[15 - place]]
    assert mixed
    for place in mixed:
        own = cKDTree(split.points[place]).query(batch.points[place])[0] < 1e-5
        assert batch.shares[place, split.labels[place]] == pytest.approx(own.mean(), abs=0.1)


def test_outliers_belong_to_no_class(shapes):
    batch = drawn(shapes, outliers=0.5)
    assert batch.points.isfinite().all()
    assert 16 < (batch.shares == 1 / batch.shares.shape[1]).all(1).sum() < 48


def test_normals_turn_and_mirror_with_their_points(shapes):
    steps = replace(shapes.description.preprocessing, channels=("normals",))
    points = np.concatenate([shapes.points, shapes.points], 2)
    split = replace(shapes, points=points, description=replace(shapes.description, preprocessing=steps))
    points = drawn(split, **STILL, rotate="so3", mirror=True).points
    torch.testing.assert_close(points[..., :3], points[..., 3:], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("balance", "expected"), [(0, 10), (0.5, 25), (1, 50)])
def test_balance_draws_a_rare_class_more_often(shapes, balance, expected):
    split = replace(shapes.select(np.arange(100) % len(shapes)), labels=(np.arange(100) < 10).astype(np.int64))
    batches = Batches(split, poem_models.create("poemnet-tiny", 2), Recipe(balance=balance), torch.device("cpu"))
    assert abs(split.labels[batches.order(np.random.default_rng(0))].sum() - expected) <= 4


def test_the_temperature_undoes_overconfidence():
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 10)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    fitted = calibration_for(3 * logits, labels)
    assert fitted.temperature == pytest.approx(3, rel=0.08)
    doubted = (3 * logits / fitted.temperature).softmax(1).amax(1) < fitted.least_confidence
    assert doubted.float().mean() == pytest.approx(0.03, abs=0.002)


def test_a_faultless_validation_gives_neither_certainty_nor_a_high_bar():
    logits = 4 * torch.eye(5).repeat(4, 1)
    fitted = calibration_for(logits, logits.argmax(1))
    assert 0.9 < (logits / fitted.temperature).softmax(1).max() < 0.99
    assert fitted.least_confidence == 0.6


def test_a_folder_of_scans_gets_scan_like_augmentation_unless_told_otherwise(shapes, tmp_path):
    for number, (cloud, label) in enumerate(zip(shapes.points[:: len(shapes) // 40], np.arange(40) % 2, strict=False)):
        (tmp_path / "scans" / f"class {label}").mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "scans" / f"class {label}" / f"{number}.npy", cloud)
    quick = {"epochs": 1, "points": 64, "progress": False, "options": {"width": 32}}
    for name, settings, expected in (("usual", {}, ("z", 0.5)), ("told", {"scans": 0, "rotate": "none"}, ("none", 0))):
        poem_models.train("poemnet-tiny", tmp_path / "scans", tmp_path / name, **quick, **settings)
        recipe = checkpoint.read(tmp_path / name).training["settings"]
        assert (recipe["rotate"], recipe["scans"]) == expected
