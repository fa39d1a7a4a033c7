import numpy as np
import pytest
from scipy.spatial import cKDTree
from scipy.stats import ortho_group

from poem_runtime import frames
from poem_runtime.errors import PoemError


def lopsided_surface(count, seed):
    """An egg with three different axes, fatter at one end of each."""
    directions = np.random.default_rng(seed).normal(size=(count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    x, y, z = directions.T
    surface = np.column_stack([x * (1 + 0.4 * y), 0.6 * y * (1 + 0.5 * x), 0.3 * z + 0.25 * x * x])
    return surface / np.linalg.norm(surface, axis=1).max()


def test_samples_are_frozen_and_fill_the_ball():
    samples = frames.ball_samples(20000)
    np.testing.assert_allclose(samples[0], [-0.182415, -0.820661, 0.082468], atol=1e-6)
    assert np.linalg.norm(samples, axis=1).max() <= 1
    np.testing.assert_allclose(samples.T @ samples / len(samples), np.eye(3) / 5, atol=0.006)


def test_basis_is_the_signed_svd_of_the_field():
    cloud, samples = lopsided_surface(300, 0), frames.ball_samples(1000)
    distances = cKDTree(cloud).query(samples)[0]
    left, _, right = np.linalg.svd(np.column_stack([samples, distances]), full_matrices=False)
    np.testing.assert_allclose(frames.field_basis(cloud, samples), right.T * np.sign(left.T @ distances), atol=1e-8)


def test_basis_turns_with_the_cloud_when_the_samples_turn_too():
    cloud, samples, turn = lopsided_surface(300, 0), frames.ball_samples(1000), ortho_group.rvs(3, random_state=1)
    basis, turned = frames.field_basis(cloud, samples), frames.field_basis(cloud @ turn, samples @ turn)
    np.testing.assert_allclose(turned, np.vstack([turn.T @ basis[:3], basis[3]]), atol=1e-8)


def test_svd_frame_is_steady_under_resampling():
    first, second = (frames.canonical_axes(lopsided_surface(2000, seed), "svd") for seed in (0, 1))
    assert first[:, 0] @ second[:, 0] > 0.99


@pytest.mark.parametrize("seed", range(4))
def test_moment_frame_follows_a_cloud_that_is_turned_moved_and_scaled(seed):
    cloud, turn = lopsided_surface(500, 0), ortho_group.rvs(3, random_state=seed)
    expected = turn.T @ frames.canonical_axes(cloud, "moment")
    found = frames.canonical_axes(7 * cloud @ turn + 100, "moment")
    assert (expected * found).sum(axis=0).min() > 0.995


@pytest.mark.parametrize("frame", frames.FRAMES)
@pytest.mark.parametrize("flat_axes", [1, 2, 3], ids=["plane", "line", "one place"])
def test_degenerate_clouds_get_a_repeatable_orthogonal_frame(frame, flat_axes):
    cloud = lopsided_surface(50, 0)
    cloud[:, :flat_axes] = 0
    axes = frames.canonical_axes(cloud, frame)
    np.testing.assert_allclose(axes.T @ axes, np.eye(3), atol=1e-12)
    np.testing.assert_array_equal(axes, frames.canonical_axes(cloud, frame))


def test_bad_requests_are_named():
    with pytest.raises(PoemError, match="svd, moment"):
        frames.canonical_axes(np.ones((4, 3)), "pca")
    with pytest.raises(PoemError, match=r"\(0, 3\)"):
        frames.canonical_axes(np.ones((0, 3)), "svd")
