import numpy as np
import torch
from scipy.stats import norm

from poem_models import PoemUpdate
from poem_models.layers import BinaryLinear
from poem_models.update import Mixture, em_pull


def gaussian_weights():
    return torch.randn(4096, generator=torch.Generator().manual_seed(0))


def densities(mixture, weights):
    return mixture.share.numpy() * norm.pdf(weights.numpy()[:, None], mixture.mean, mixture.variance.sqrt())


def stepped(layer, rate=0.1, **pulls):
    layer.weight.grad, layer.scale.grad = torch.zeros_like(layer.weight), torch.zeros_like(layer.scale)
    PoemUpdate(layer, every=1, **pulls).step(torch.optim.SGD(layer.parameters(), rate))
    return layer


def test_em_rounds_keep_the_mean_and_never_lower_the_likelihood():
    weights = gaussian_weights().double().exp() - 1
    mixture, likelihoods = Mixture.fit(weights, (weights > 0).double()), []
    for _ in range(5):
        density = densities(mixture, weights)
        np.testing.assert_allclose(mixture.upper(weights), density[:, 1] / density.sum(1), atol=1e-9)
        likelihoods.append(np.log(density.sum(1)).sum())
        mixture = Mixture.fit(weights, mixture.upper(weights))
        np.testing.assert_allclose([mixture.share.sum(), mixture.share @ mixture.mean], [1, weights.mean()])
    assert likelihoods == sorted(likelihoods)


def test_the_em_term_empties_the_valley_and_keeps_the_signs():
    start = gaussian_weights()
    assert not em_pull(start)[start.abs() > 1].any()
    weights = start.clone()
    for _ in range(300):
        weights += 0.05 * em_pull(weights)
    assert (weights.abs() < 0.2).float().mean() < 0.005
    assert ((weights > 0) != (start > 0)).float().mean() < 0.01


def test_weights_of_one_sign_have_no_em_term():
    assert not em_pull(torch.rand(4, 4) + 0.1).any()


def test_the_reconstruction_gradient_is_that_of_its_loss():
    torch.manual_seed(0)
    layer = BinaryLinear(20, 6)
    layer.scale.data += torch.rand(6)
    loss = 0.3 * (layer.weight - layer.scale[:, None] * layer.weight.detach().sign()).square().sum() / 2
    expected = torch.autograd.grad(loss, [layer.weight, layer.scale])
    layer.weight.grad, layer.scale.grad = torch.zeros(6, 20), torch.zeros(6)
    PoemUpdate(layer, reconstruction=0.3, em=0).add_to_gradients()
    torch.testing.assert_close((layer.weight.grad, layer.scale.grad), expected)


def test_the_pull_moves_weights_towards_their_scaled_signs():
    torch.manual_seed(0)
    layer = BinaryLinear(20, 6)
    weight, scale = layer.weight.detach().clone(), layer.scale.detach().clone()
    stepped(layer, reconstruction=2, em=0)
    torch.testing.assert_close(layer.weight, weight.lerp(scale[:, None] * weight.sign(), 0.2))
    torch.testing.assert_close(layer.scale, scale)  # mean |W| is already the best scale


def test_without_pulls_a_step_only_clips():
    layer = BinaryLinear(3, 1)
    layer.weight.data, layer.scale.data = torch.tensor([[-3, 0.25, 2]]), torch.tensor([-0.5])
    stepped(layer, reconstruction=0, em=0)
    assert (layer.weight.tolist(), layer.scale.tolist()) == ([[-1, 0.25, 1]], [0.5])
