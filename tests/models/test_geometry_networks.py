"""PointNet++ and DGCNN, and what all the networks that use geometry have in common."""

import pytest
import torch

import poem_models
from poem_models.geometry import group, nearest
from poem_models.layers import BatchNorm, Linear
from poem_models.networks.dgcnn import EdgeStage
from poem_runtime.errors import PoemError
from settled_networks import CLASSES, blobs, settled, untrained

NAMES = ["pointnet2", "pointnet2-msg", "dgcnn", "tetrasphere", "implicit"]


def weights(net, bits=(1, 32)):
    return sum(layer.weight.numel() for layer in net.modules() if isinstance(layer, Linear) and layer.bits in bits)


@pytest.mark.parametrize(
    ("name", "options", "in_all", "binary"),
    [
        ("pointnet2", {"real_coordinates": False}, 1_465_664, 1_455_232),
        ("pointnet2", {}, 1_465_664, 1_455_232 - 3 * (128 + 256)),
        ("pointnet2-msg", {"real_coordinates": False}, 1_733_792, 1_723_072),
        ("dgcnn", {}, 1_804_672, 1_794_048),
    ],
)
def test_weights_are_as_many_as_published(name, options, in_all, binary):
    net = poem_models.create(name, **options)
    assert (weights(net), weights(net, bits=[1])) == (in_all, binary)
    assert weights(poem_models.create(name, binary=False), bits=[32]) == in_all


@pytest.mark.parametrize("binary", [True, False], ids=["1bit", "float"])
@pytest.mark.parametrize("task", ["classify", "parts", "scenes"])
@pytest.mark.parametrize("name", NAMES)
def test_a_thin_step_reaches_every_parameter(name, task, binary):
    net = untrained(name, task, binary)
    net.thin(1 / 16)
    logits = net(torch.from_numpy(blobs(3, 96, net.spec.channels)), torch.arange(3))
    assert logits.shape == ((3, CLASSES) if task == "classify" else (3, 6, CLASSES))
    logits.square().sum().backward()
    assert [path for path, p in net.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


@pytest.mark.parametrize(
    ("name", "task", "binary", "options"),
    [
        ("pointnet2", "classify", True, {"real_coordinates": False}),
        ("pointnet2", "scenes", False, {}),
        ("dgcnn", "classify", True, {"hamming": True}),
        ("dgcnn", "classify", False, {}),
        ("dgcnn", "parts", False, {}),
        ("tetrasphere", "classify", False, {}),
    ],
)
@torch.no_grad()
def test_the_training_shortcuts_compute_the_plain_definition(name, task, binary, options):
    net = settled(name, task, binary, points=32, **options).double()
    clouds, category = torch.from_numpy(blobs(1, 32, net.spec.channels)).double(), torch.tensor([1])
    net.thin(0.25)  # which eval mode must ignore
    plain = net(clouds, category)
    net.thin(1.0)
    for layer in net.modules():
        layer.training = not isinstance(layer, BatchNorm | torch.nn.Dropout)
    torch.testing.assert_close(net(clouds, category), plain)


@torch.no_grad()
def test_dgcnn_labels_follow_a_shuffle():
    net = settled("dgcnn", "scenes", points=48).double()
    clouds, order = torch.from_numpy(blobs(2, 48, 6)).double(), torch.randperm(48)
    # One flipped tie would change a few points, and 1-bit features can coincide; a wrong index would change them all.
    same = torch.isclose(net(clouds[:, order]), net(clouds)[:, order]).all(dim=2)
    assert same.double().mean() > 0.9


@torch.no_grad()
def test_hamming_search_compares_the_bits_of_the_centres():
    torch.manual_seed(0)
    stage, x = EdgeStage(16, [8], 5, "hamming", binary=True).eval(), torch.randn(2, 30, 16)
    norm = stage.units[0].linear.norm
    norm.weight.normal_()
    norm.bias.normal_()
    bits = norm(torch.cat([x, x], dim=2))[..., 16:] > 0
    index = (bits[:, :, None] != bits[:, None]).sum(dim=3).argsort(dim=2, stable=True)[..., :5]
    assert not torch.equal(index, nearest(x, x, 5))
    assert torch.equal(stage(x), stage.units(group(x, index) - x[:, :, None], x[:, :, None]))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("dgcnn", {"hamming": True, "binary": False}, "only the 1-bit dgcnn"),
        ("dgcnn", {"hamming": "no"}, "true or false"),
        ("dgcnn", {"neighbours": 0}, "whole number of 1 or more"),
        ("pointnet2", {"real_coordinates": 2}, "true or false"),
        ("tetrasphere", {"channels": 6}, "coordinates alone"),
        ("tetrasphere", {"spheres": 1.5}, "whole number"),
        ("implicit", {"radius": 0}, "radius must be a number above 0"),
        ("implicit", {"components": 300}, "1 to 256 components"),
    ],
)
def test_bad_options_are_named(name, arguments, message):
    with pytest.raises(PoemError, match=message):
        poem_models.create(name, **arguments)
