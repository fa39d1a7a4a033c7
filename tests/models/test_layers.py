import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from poem_models.geometry import ball_query, group, nearest, patch_offsets
from poem_models.layers import BinaryLinear, Block, Linear, Unit, concatenate, sign


def plain_sign(x):
    clipped = torch.where(x.abs() <= 1, x, x.detach())
    return torch.where(x > 0, 1.0, -1.0) + (clipped - clipped.detach())


def plain_norm(norm, x):
    rows = x.flatten(0, -2)
    return (x - rows.mean(0)) / (rows.var(0, correction=0) + 1e-5).sqrt() * norm.weight + norm.bias


def plain_unit(unit, parts):
    """The unit as the paper writes it, on the whole concatenation."""
    x, linear = concatenate(parts), unit.linear
    binary = isinstance(linear, BinaryLinear)
    y = plain_sign(plain_norm(linear.norm, x)) @ plain_sign(linear.weight).T if binary else x @ linear.weight.T
    if linear.pool:
        y = y.max(-2).values
    y = plain_norm(unit.norm, y * linear.scale if binary else y)
    return torch.where(y > 0, y, y * unit.activation.slope)


def scrambled(unit):
    with torch.no_grad():
        for tensor in unit.parameters():
            tensor.uniform_(-1, 1)
        if isinstance(unit.linear, BinaryLinear):
            unit.linear.scale.uniform_(0.1, 1)
    return unit


def test_sign_is_two_valued_and_its_window_is_closed():
    x = torch.tensor([-1.5, -1, -0.0, 0, 1e-30, 1, 1.0001], requires_grad=True)
    signs = sign(x)
    signs.sum().backward()
    assert signs.tolist() == [-1, -1, -1, -1, 1, 1, 1]
    assert x.grad.tolist() == [0, 1, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("pool", [True, False])
@pytest.mark.parametrize(
    "shapes",
    [
        pytest.param([(6, 300, 65)], id="points"),
        pytest.param([(3, 7, 5, 65), (3, 7, 1, 9)], id="edges and their centres"),
        pytest.param([(8, 1, 9), (8, 20, 3), (8, 20, 62)], id="a global vector and two layers"),
        pytest.param([(5, 203, 64)], id="packed points"),
        pytest.param([(5, 203, 3), (5, 1, 32)], id="packed coordinates"),
        pytest.param([(3, 67, 5, 288), (3, 67, 1, 32)], id="packed edges and their centres"),
        pytest.param([(8, 1, 9), (8, 20, 512), (8, 20, 32)], id="packed layers and a global vector"),
    ],
)
def test_training_matches_the_plain_formula_and_its_gradients(binary, pool, shapes):
    torch.manual_seed(0)
    outputs = 33 if shapes[-1][-1] % 32 else 96
    unit = scrambled(Unit(sum(shape[-1] for shape in shapes), outputs, binary=binary, pool=pool))
    parts = [torch.randn(shape, requires_grad=True) for shape in shapes]
    same_values_and_gradients(unit(*parts), plain_unit(unit, parts), [*parts, *unit.parameters()])


def same_values_and_gradients(found, expected, leaves):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    direction = torch.randn_like(found)
    for ours, theirs in zip(*(torch.autograd.grad(y, leaves, direction) for y in (found, expected)), strict=True):
        # Batch norm's gradient is a difference of large sums, so its rounding error is absolute.
        torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 64), (288, 288), (32, 96)])
@pytest.mark.parametrize("looks_around", [False, True])
def test_a_block_matches_the_plain_formula_and_its_gradients(binary, inputs, outputs, looks_around):
    torch.manual_seed(0)
    block, xyz = scrambled(Block(inputs, outputs, binary=binary)), torch.rand(3, 101, 3)
    linear, x = block.linear, torch.randn(3, 101, inputs, requires_grad=True)
    y = plain_sign(plain_norm(linear.norm, x)) @ plain_sign(linear.weight).T if binary else x @ linear.weight.T
    own = torch.randint(101, (3, 40)) if looks_around and inputs != outputs else None
    index = nearest(xyz, xyz if own is None else group(xyz, own), 5) if looks_around else None
    if looks_around:
        y = group(y, index).max(2).values - (y if own is None else group(y, own))
    if binary:
        linear.scale.data[::2] = 1e-3  # small enough for the norm's eps to give it a gradient
        y = y * linear.scale
    shortcut = x if inputs == outputs else torch.randn(y.shape, requires_grad=True)
    normed = plain_norm(block.norm, y)
    expected = shortcut + torch.where(normed > 0, normed, normed * block.activation.slope)
    found = block(x, index, own, None if shortcut is x else shortcut)
    same_values_and_gradients(found, expected, [x, shortcut, *block.parameters()])
    torch.testing.assert_close(block.norm.running_mean, 0.1 * y.mean((0, 1)), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(block.norm.running_var, 0.9 + 0.1 * y.flatten(0, 1).var(0), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("extra", [0, 3, 12])
def test_a_pooled_layer_on_patches_matches_the_plain_formula_and_its_gradients(extra):
    torch.manual_seed(0)
    unit, xyz = scrambled(Unit(4 + extra, 96, binary=False, pool=True)), torch.rand(3, 200, 3)
    index = ball_query(xyz, xyz[:, :90], 0.3, 13)
    others, steps = (
        group(torch.rand(3, 200, extra), index) if extra else index[..., None][..., :0],
        group(xyz, index) - xyz[:, :90, None],
    )
    found = unit(torch.cat([patch_offsets(xyz, xyz[:, :90], index), others], 3))
    expected = plain_unit(unit, [steps, steps.square().sum(3, keepdim=True), others])
    same_values_and_gradients(found, expected, list(unit.parameters()))


@pytest.mark.parametrize("binary", [True, False])
def test_mixed_precision_on_a_cpu_goes_backwards_too(binary):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(
        Unit(3, 32, binary=False), Block(32, 32, binary=binary), Unit(32, 32, binary=binary, pool=True)
    )
    x = torch.randn(40, 50, 3)
    with torch.autocast("cpu", torch.bfloat16):
        y = layers(x)
        y.float().square().mean().backward(retain_graph=True)
    y.float().square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layers.parameters())
    assert layers[0].linear.weight.grad.abs().sum() > 0


def test_parts_keep_the_running_statistics_of_their_own_channels():
    torch.manual_seed(0)
    apart = BinaryLinear(7, 4)
    joined = copy.deepcopy(apart)
    parts = [torch.randn(50, 1, 3) + 5, torch.randn(50, 6, 4) * 3]
    apart(*parts), joined(concatenate(parts))
    torch.testing.assert_close(apart.norm.running_mean, joined.norm.running_mean)
    torch.testing.assert_close(apart.norm.running_var, joined.norm.running_var, atol=0, rtol=0.01)


@pytest.mark.parametrize("inputs", [3, 131, 259])
def test_eval_mode_rounds_each_step_as_numpy_does(inputs):
    torch.manual_seed(inputs)
    unit = scrambled(Unit(inputs, 40, binary=True, pool=True))
    x = torch.randn(4, 9, inputs)
    unit(x)
    state = {name: tensor.numpy() for name, tensor in unit.eval().state_dict().items()}

    def norm(values, prefix):
        gain = state[f"{prefix}.weight"] / np.sqrt(state[f"{prefix}.running_var"] + np.float32(1e-5))
        return values * gain + (state[f"{prefix}.bias"] - state[f"{prefix}.running_mean"] * gain)

    agreements = ((norm(x.numpy(), "linear.norm") > 0)[..., None, :] == (state["linear.weight"] > 0)).sum(-1)
    y = norm((2 * agreements - inputs).max(1).astype(np.float32) * state["linear.scale"], "norm")
    np.testing.assert_array_equal(unit(x).detach(), np.where(y > 0, y, y * state["activation.slope"]))


def test_other_precisions_take_the_plain_path():
    torch.manual_seed(0)
    unit, x = Unit(9, 5, binary=True, pool=True), torch.randn(4, 6, 9)
    single = unit(x)
    double = unit.double()(x.double())
    F.mse_loss(double, torch.ones_like(double)).backward()
    torch.testing.assert_close(double.float(), single, atol=1e-4, rtol=1e-4)
    assert unit.linear.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("layer", [Linear(32, 32), BinaryLinear(64, 32), BinaryLinear(64, 32, pool=True)])
@pytest.mark.parametrize("width", [3, 96])
def test_a_wrong_width_never_reaches_the_kernels(layer, width):
    with pytest.raises(RuntimeError):
        layer(torch.randn(4, 50, width))


def test_another_default_precision_changes_no_answer():
    torch.manual_seed(0)
    unit, x = Unit(32, 32, binary=True), torch.randn(4, 50, 32)
    expected = unit(x)
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(unit(x), expected, atol=1e-4, rtol=1e-4)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_product_may_be_changed_in_place():
    layer, x = Linear(3, 32), torch.randn(4, 50, 3)
    layer(x).relu_().sum().backward()
    torch.testing.assert_close(layer.weight.grad, (x @ layer.weight.T > 0).flatten(0, 1).T.float() @ x.flatten(0, 1))
