"""poemnet in PyTorch, and the options that size every network."""

import numpy as np
import pytest
import torch

import poem_models
from poem_models.geometry import farthest_points, group, interpolate, nearest, neighbour_max
from poem_models.layers import BinaryLinear
from poem_runtime.errors import PoemError
from settled_networks import CATEGORIES, blobs, settled, untrained

SMALL = {"width": 32, "centres": [24, 6], "depth": 2}


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("task", ["classify", "parts", "scenes"])
def test_the_training_path_with_fixed_statistics_gives_the_deployed_answer(task, binary):
    net = settled("poemnet", task, binary, **SMALL)
    clouds, category = torch.from_numpy(blobs(6, 100, net.spec.channels)), torch.arange(6) % CATEGORIES
    expected = net(clouds, category)
    for module in net.train().modules():
        if hasattr(module, "running_mean") or isinstance(module, torch.nn.Dropout):
            module.eval()
    torch.testing.assert_close(net(clouds, category), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("task", ["classify", "parts"])
@pytest.mark.parametrize("name", ["poemnet-tiny", "poemnet", "poemnet-large"])
def test_every_parameter_learns_and_most_weights_are_one_bit(name, task):
    net = untrained(name, task)
    net(torch.from_numpy(blobs(4, 300)), torch.arange(4) % CATEGORIES).square().mean().backward()
    assert [path for path, parameter in net.named_parameters() if not parameter.grad.abs().sum() > 0] == []
    packed = sum(layer.weight.numel() for layer in net.modules() if isinstance(layer, BinaryLinear))
    assert packed > 0.8 * sum(parameter.numel() for parameter in net.parameters())


def test_a_sized_network_reads_the_shape_at_any_size_and_the_size_apart():
    net, clouds = settled("poemnet", sized=True, **SMALL), torch.from_numpy(blobs(3, 100))
    assert not torch.allclose(net(clouds), net(8 * clouds), atol=0.01)
    net.by_size["logits"].weight.data.zero_()
    torch.testing.assert_close(net(clouds), net(8 * clouds))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"centres": 64}, "must list"),
        ({"centres": [16, 64]}, "more centres"),
        ({"centres": [64, 0]}, "centres must be a whole number"),
        ({"width": 0.5}, "width must be a whole number"),
        ({"width": 10**6}, "at most"),
        ({"radius": 0}, "above 0"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(PoemError, match=cause):
        poem_models.create("poemnet", **options)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("task", ["classify", "parts", "scenes"])
@pytest.mark.parametrize("name", ["pointnet", "pointnet2", "dgcnn", "tetrasphere", "implicit"])
def test_a_quarter_of_the_width_leaves_about_a_sixteenth_of_the_weights(name, task, binary):
    with torch.device("meta" if name != "implicit" else "cpu"):
        usual = sum(parameter.numel() for parameter in untrained(name, task, binary).parameters())
    net = untrained(name, task, binary, width=16).eval()
    assert 1 / 40 < sum(parameter.numel() for parameter in net.parameters()) / usual < 1 / 10
    logits = net(torch.from_numpy(blobs(1, 20, net.spec.channels)), torch.zeros(1, dtype=torch.int64))
    assert logits.shape == ((1, 7) if task == "classify" else (1, 20, 7))


def test_sampling_among_the_first_points_ignores_the_rest():
    clouds = torch.from_numpy(blobs(2, 300))
    assert torch.equal(farthest_points(clouds, 20, among=70), farthest_points(clouds[:, :70].double(), 20))
    assert torch.equal(farthest_points(clouds, 20, among=999), farthest_points(clouds.double(), 20))


@pytest.mark.parametrize("operator", ["maximum", "interpolation"])
def test_the_fused_gathers_have_the_plain_ones_gradients(operator):
    fine, coarse = torch.from_numpy(blobs(3, 90)), torch.from_numpy(blobs(3, 40, seed=1))
    features, index = torch.randn(3, 40, 96, requires_grad=True), nearest(coarse, fine, 3)
    if operator == "maximum":
        found, expected = neighbour_max(features, index), group(features, index).amax(2)
    else:
        weights = 1 / ((group(coarse, index) - fine[:, :, None]).square().sum(3, keepdim=True) + 1e-8)
        found, expected = (
            interpolate(fine, coarse, features),
            (group(features, index) * weights).sum(2) / weights.sum(2),
        )
    direction = torch.randn_like(found)
    gradients = [torch.autograd.grad(y, features, direction)[0] for y in (found, expected)]
    np.testing.assert_allclose(found.detach(), expected.detach(), atol=1e-5)
    np.testing.assert_allclose(*gradients, atol=1e-5)


def test_an_index_outside_its_cloud_never_reaches_the_kernels():
    with pytest.raises(PoemError, match="from 0 to 4"):
        neighbour_max(torch.randn(2, 5, 32), torch.full((2, 3, 2), 5))
