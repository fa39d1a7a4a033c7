import numpy as np
import pytest
import torch
from scipy.spatial import cKDTree
from scipy.stats import ortho_group

import poem_models
from poem_models import checkpoint
from poem_models.embedding import ImplicitEmbedding, implicit_embedding
from poem_models.geometry import distance_field
from settled_networks import blobs, settled

XYZ = torch.from_numpy(blobs(2, 80))


@pytest.fixture(scope="module")
def embedding():
    return ImplicitEmbedding()


def test_the_field_equals_a_tree_search(embedding):
    cloud = blobs(1, 300)
    places = cloud[0, :, None].astype(float) + embedding.offsets.numpy()
    expected = cKDTree(cloud[0]).query(places)[0]
    np.testing.assert_allclose(distance_field(torch.from_numpy(cloud), embedding.offsets)[0], expected, atol=2e-7)
    for kind in (torch.float32, torch.float64):
        first = distance_field(torch.from_numpy(cloud).to(kind), embedding.offsets.to(kind), count=7)
        np.testing.assert_allclose(first[0], expected[:7], atol=2e-7)


def test_the_field_turns_with_the_cloud_and_its_offsets(embedding):
    turn = torch.from_numpy(ortho_group.rvs(3, random_state=0)).float()
    turned = distance_field(XYZ @ turn, embedding.offsets @ turn)
    torch.testing.assert_close(turned, distance_field(XYZ, embedding.offsets))


def test_the_embedding_solves_the_ridge_regression(embedding):
    layer, offsets = embedding.hidden_layer.numpy().astype(float), embedding.offsets.numpy().astype(float)
    np.testing.assert_allclose(layer @ layer.T, np.eye(4), atol=1e-6)
    spread = offsets.std()
    assert spread == pytest.approx(0.3 / np.sqrt(5), rel=0.05)
    hidden = np.maximum(np.column_stack([offsets, np.full(len(offsets), spread)]) @ layer, 0)
    field = distance_field(XYZ, embedding.offsets)[0].numpy()
    expected = np.linalg.solve(hidden.T @ hidden + spread**2 * np.eye(256), hidden.T @ field.T).T
    np.testing.assert_allclose(embedding(XYZ)[0], expected, atol=1e-5)
    assert torch.equal(implicit_embedding(XYZ), embedding(XYZ))


def test_the_embedding_ignores_position_and_scale_and_follows_order(embedding):
    expected = embedding(XYZ)
    torch.testing.assert_close(embedding(XYZ + torch.tensor([0.5, -1, 0.25])), expected)
    torch.testing.assert_close(implicit_embedding(3 * XYZ, radius=0.9), expected)
    torch.testing.assert_close(embedding(XYZ.flip(1)), expected.flip(1))


def test_a_few_components_reconstruct_almost_as_well_as_all(embedding):
    field = distance_field(XYZ, embedding.offsets)
    full, short = (
        (form.reconstruct(form(XYZ), form.offsets) - field).square().mean().sqrt()
        for form in (embedding, ImplicitEmbedding(components=32))
    )
    assert full <= short < 1.15 * full < 0.03


@pytest.mark.parametrize(("task", "classes", "count"), [("classify", 40, 4_777_640), ("segment", 50, 5_827_506)])
def test_parameters_are_as_many_as_published(task, classes, count):
    net = poem_models.create("implicit", classes, task, binary=False, channels=6)
    assert sum(parameter.numel() for parameter in net.parameters()) == count


@torch.no_grad()
def test_prepared_rows_give_the_same_logits_in_any_order():
    net = settled("implicit", binary=False, points=20)
    torch.testing.assert_close(net.forward_prepared(net.prepare(XYZ).flip(1)), net(XYZ))


@torch.no_grad()
def test_a_checkpoint_carries_the_constants(tmp_path):
    net = poem_models.create("implicit", samples=64, hidden=32).eval()
    net.embedding.offsets.mul_(0.5)
    net.embedding.solver.neg_()
    checkpoint.save(net, tmp_path / "implicit.ckpt")
    assert torch.equal(poem_models.load(tmp_path / "implicit.ckpt").prepare(XYZ), net.prepare(XYZ))
