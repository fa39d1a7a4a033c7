"""The kernels that training calls, against brute force."""

import numpy as np
import pytest
import torch

from poem_models.eager import norms, products, search, signed_sums, winning_rows
from poem_models.eager.products import Bits
from poem_models.layers import BatchNorm


def signs(x):
    return np.where(x > 0, 1.0, -1.0)


def squared(a, b):
    squares = np.square(a[:, :, None] - b[:, None])
    return sum(squares[..., axis] for axis in range(squares.shape[-1]))


def grid_clouds(points, seed=0, channels=3):
    """Coordinates on a coarse grid, so that ties and repeated points are everywhere."""
    return np.random.default_rng(seed).integers(-6, 7, (2, points, channels)).astype(np.float32) / np.float32(7)


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("inputs", "channels"), [(32, 32), (224, 96), (256, 64), (512, 32)])
def test_products_and_their_gradients_equal_those_of_the_signs(inputs, channels, threads):
    rng = np.random.default_rng(inputs)
    weights = rng.integers(-1, 2, (channels, inputs)).astype(np.float32)
    scale = rng.integers(1, 4, channels).astype(np.float32)
    same, tensor = np.testing.assert_array_equal, torch.from_numpy
    for groups, rows in [(1, 1), (45, 7), (2, 201)]:
        x = rng.integers(-1, 2, (groups * rows, inputs)).astype(np.float32)
        x[0] = -signs(weights[0])
        x_bits, weight_bits = Bits.of(tensor(x)), Bits.of(tensor(weights))
        expected = signs(x) @ signs(weights).T
        same(products.sign_product(x_bits, weight_bits, tensor(scale)), expected * scale)
        same(products.sign_product(x_bits, weight_bits), expected)

        # Small whole numbers add up exactly in any order.
        gradient = rng.integers(-9, 10, expected.shape).astype(np.float32)
        same(signed_sums.times_signs(tensor(gradient), tensor(scale), weight_bits), gradient * scale @ signs(weights))
        same(signed_sums.transposed_times_signs(tensor(gradient), x_bits), gradient.T @ signs(x))

        grouped = expected.reshape(groups, rows, channels)
        best, winners = products.pooled_product(x_bits, weight_bits, rows)
        same(best, grouped.max(axis=1))
        same(winners, grouped.argmax(axis=1))
        scattered = (np.arange(rows)[:, None] == grouped.argmax(axis=1)[:, None]) * gradient[:groups, None]
        winning_rows.add_to_inputs(
            tensor(gradient[:groups]), winners, weight_bits, to_x := torch.ones(groups, rows, inputs)
        )
        same(to_x, 1 + scattered @ signs(weights))
        same(winning_rows.to_weights(tensor(gradient[:groups]), winners, x_bits), np.vstack(scattered).T @ signs(x))
        np.testing.assert_allclose(winning_rows.group_means(x_bits, rows), signs(x).reshape(groups, rows, -1).mean(1))


def test_moments_survive_a_large_mean(threads):
    x = np.random.default_rng(0).normal(1000, 0.1, (5001, 32)).astype(np.float32)
    norm = BatchNorm(32)
    norm.momentum = 1
    norms.standardising(norm.terms(), torch.from_numpy(x))
    np.testing.assert_allclose(norm.running_mean, x.mean(0, np.float64), rtol=1e-6)
    np.testing.assert_allclose(norm.running_var, x.var(0, np.float64, ddof=1), rtol=1e-4)


@pytest.mark.parametrize("points", [1, 5, 64, 65, 700, 2100])
def test_farthest_points(points):
    clouds = grid_clouds(points)
    for cloud, found in zip(clouds, search.farthest_points(clouds, 40), strict=True):
        taken = [squared(cloud[None], np.zeros((1, 1, 3), np.float32)).argmax()]
        while len(taken) < 40:
            taken.append(squared(cloud[None], cloud[None, taken])[0].min(axis=1).argmax())
        assert found.tolist() == taken


@pytest.mark.parametrize("points", [1, 5, 64, 65, 700])
def test_ball_query_pads_with_the_first_hit_or_takes_the_nearest(points):
    clouds, centres = grid_clouds(points), grid_clouds(30, seed=1) * np.float32(1.5)
    distances = squared(centres, clouds).reshape(-1, points)
    for row, found in zip(distances, search.ball_query(clouds, centres, 0.5, 9).reshape(-1, 9), strict=True):
        hits = np.flatnonzero(row <= 0.25).tolist() or [row.argmin()]
        assert found.tolist() == (hits + hits[:1] * 9)[:9]


@pytest.mark.parametrize(("channels", "hamming"), [(3, False), (21, False), (5, True), (64, True), (300, True)])
@pytest.mark.parametrize("count", [3, 40])
def test_nearest_breaks_ties_by_lowest_index(channels, hamming, count):
    for points in [1, 30, 65, 1100]:
        # Whole numbers keep the expanded form of wide distances exact.
        clouds, queries = (np.round(grid_clouds(size, size, channels) * 2) for size in (points, 27))
        distances = squared(signs(queries), signs(clouds)) if hamming else squared(queries, clouds)
        order = np.argsort(distances, axis=-1, kind="stable")[..., :count]
        padded = np.concatenate([order, order[..., :1].repeat(count - order.shape[-1], axis=-1)], axis=-1)
        np.testing.assert_array_equal(search.nearest(clouds, queries, count, hamming), padded)


def test_overflowing_distances_still_give_indices_inside_the_cloud():
    for channels in (3, 21):
        clouds = grid_clouds(70, channels=channels) * np.float32(3e38)
        found = search.nearest(clouds, clouds, 3)
        assert found.min() >= 0 and found.max() < 70
    for scale in (3e38, np.inf, np.nan):
        with np.errstate(invalid="ignore"):
            found = search.farthest_points(grid_clouds(70) * np.float32(scale), 40)
        assert found.min() >= 0 and found.max() < 70


@pytest.mark.parametrize("points", [1, 130])
def test_distance_field_equals_brute_force(points):
    rng = np.random.default_rng(0)
    clouds = rng.uniform(-1, 1, (2, points, 3)).astype(np.float32)
    offsets = rng.uniform(-0.2, 0.2, (45, 3)).astype(np.float32)
    samples = (clouds[:, :, None].astype(np.float64) + offsets).reshape(2, -1, 3)
    expected = np.sqrt(squared(samples, clouds).min(axis=-1)).reshape(2, points, 45)
    np.testing.assert_allclose(search.distance_field(clouds, offsets), expected, atol=2e-7)  # a rounding of 1.0
