import pytest
import torch

import poem_models
from poem_models.layers import Linear
from poem_runtime.errors import PoemError


def test_weight_counts_are_the_published_ones():
    layers = [layer for layer in poem_models.create("pointnet").modules() if isinstance(layer, Linear)]
    assert sum(layer.weight.numel() for layer in layers) == 3_449_472
    assert sum(layer.weight.numel() for layer in layers if layer.bits == 1) == 3_438_848


@pytest.mark.parametrize(
    "settings",
    [{}, {"binary": False}, {"task": "segment", "channels": 6}, {"task": "segment", "categories": 3}],
    ids=["classes", "float", "scenes", "parts"],
)
def test_order_and_repeats_of_points_do_not_matter(settings):
    torch.manual_seed(0)
    net = poem_models.create("pointnet", 7, **settings)
    points, category = torch.randn(3, 20, net.spec.channels), torch.arange(3)
    net(points, category).square().sum().backward()
    assert all(parameter.grad is not None for parameter in net.parameters())
    order = torch.cat([torch.randperm(20), torch.tensor([4, 4])])
    logits = net.eval()(points, category)
    assert logits.shape == ((3, 20, 7) if "task" in settings else (3, 7))
    torch.testing.assert_close(net(points[:, order], category), logits[:, order] if "task" in settings else logits)


@pytest.mark.parametrize("binary", [True, False])
def test_t_nets_start_as_the_identity(binary):
    points = torch.randn(2, 10, 3)
    assert torch.equal(poem_models.create("pointnet", binary=binary).align_points(points), points)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: poem_models.create("pointless"), "choose from .*pointnet"),
        (lambda: poem_models.create("pointnet", task="detect"), "no task 'detect'"),
        (lambda: poem_models.create("pointnet", depth=3), "no option 'depth'"),
        (lambda: poem_models.create("pointnet-lite", 4, "segment", categories=2)(torch.rand(2, 5, 3)), "category"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(PoemError, match=cause):
        call()


@pytest.mark.parametrize("binary", [True, False])
def test_labelling_few_points_keeps_the_global_vector_of_all(binary):
    torch.manual_seed(0)
    net = poem_models.create("pointnet-lite", 5, "segment", binary, categories=2)
    with torch.no_grad():
        net.late[1].norm.weight.uniform_(-1, 1)
        net.late[1].activation.slope.uniform_(-1, 1)
    points, category = torch.randn(4, 80, 3), torch.tensor([0, 1, 1, 0])
    seen = []
    net.head.register_forward_pre_hook(lambda _, parts: seen.append(parts))
    for module in net.modules():
        module.training = not hasattr(module, "running_mean")
    for net.labelled in (0, 40):
        logits = net(points, category)
    assert logits.shape == (4, 40, 5)
    for whole, few in zip(*seen, strict=True):
        torch.testing.assert_close(few, whole[:, :40], atol=1e-4, rtol=1e-4)
