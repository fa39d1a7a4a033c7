import numpy as np
import pytest
import torch
from scipy.stats import ortho_group

import poem_models
from poem_models.networks import invariants
from poem_models.networks.tetrasphere import TetraTransform
from poem_models.networks.vector_neurons import VectorEdges, VectorUnit
from settled_networks import blobs, degenerate_clouds, settled, untrained

VERTICES = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]], float)
SPHERE = np.array([0.3, -0.2, 0.4, 0.1, 0.25])


def shortest_rotation(start, end):
    def reflection(normal):
        return np.eye(3) - 2 * np.outer(normal, normal) / (normal @ normal)

    return reflection(end) @ reflection(start + end)


def to_first_vertex(sphere):
    centre = sphere[:3] / sphere[4]
    return shortest_rotation(centre / np.linalg.norm(centre), VERTICES[0] / np.sqrt(3))


def filter_bank(sphere):
    """The paper's definition: the sphere and three copies turned to the other corners of a tetrahedron."""
    onto = to_first_vertex(sphere)
    return np.array([[*onto.T @ shortest_rotation(VERTICES[0], v) @ onto @ sphere[:3], *sphere[3:]] for v in VERTICES])


def responses(sphere, xyz):
    return np.column_stack([xyz, -np.ones(len(xyz)), -(xyz**2).sum(axis=1) / 2]) @ filter_bank(sphere).T


@torch.no_grad()
def lift(spheres, clouds):
    layer = TetraTransform(len(spheres)).double()
    layer.spheres.copy_(torch.tensor(np.array(spheres)))
    return layer(torch.from_numpy(clouds).double()).numpy()


def orthogonal(size, determinant):
    matrix = ortho_group.rvs(size, random_state=size)
    matrix[0] *= determinant * np.sign(np.linalg.det(matrix))
    return matrix


def test_the_oracle_has_the_published_properties():
    golden = [0.1125, -0.11553766, -0.18393817, -0.36302417]
    np.testing.assert_allclose(responses(SPHERE, np.array([[0.5, -0.1, 0.2]]))[0], golden, atol=1e-8)
    centres = filter_bank(SPHERE)[:, :3] / np.linalg.norm(SPHERE[:3])
    np.testing.assert_allclose(centres @ centres.T, np.where(np.eye(4), 1, -1 / 3), atol=1e-12)

    basis, onto, turn = np.column_stack([VERTICES, np.ones(4)]).T / 2, to_first_vertex(SPHERE), orthogonal(3, -1)
    steering, xyz = np.eye(4), blobs(1, 9)[0].astype(float)
    steering[:3, :3] = onto @ turn @ onto.T
    steered = responses(SPHERE, xyz) @ (basis.T @ steering @ basis).T
    np.testing.assert_allclose(responses(SPHERE, xyz @ turn.T), steered, atol=1e-12)


@pytest.mark.parametrize("sphere", [SPHERE, SPHERE * [1, 1, 1, -1, -1]])
def test_the_closed_form_has_the_filter_bank_s_inner_products(sphere):
    xyz = blobs(1, 20).astype(float)
    closed, full = lift([sphere], xyz)[0], responses(sphere, xyz[0])
    np.testing.assert_allclose(closed @ closed.T, full @ full.T, atol=1e-12)


def test_each_cloud_takes_the_sphere_that_most_of_its_points_vote_for():
    spheres = [[0.1, 0, 0, 0.15, 0.01], [0, 0.9, 0, 0, 0.1], [0, 0.1, 0.1, 0, 0.6]]
    clouds, winners = blobs(3, 41).astype(float) * np.array([0.3, 2.5, 12])[:, None, None], []
    for cloud, found in zip(clouds, lift(spheres, clouds), strict=True):
        lengths = [np.linalg.norm(responses(np.array(sphere), cloud), axis=1) for sphere in spheres]
        winners.append(np.bincount(np.argmax(lengths, axis=0)).argmax())
        np.testing.assert_allclose(found, lift([spheres[winners[-1]]], cloud[None])[0])
    assert winners == [0, 1, 2]


def test_tied_votes_go_to_the_first_sphere():
    opposite, xyz = SPHERE * [1, 1, 1, -1, -1], blobs(1, 10)
    np.testing.assert_allclose(lift([SPHERE, opposite], xyz), lift([SPHERE], xyz))
    near, far, two_points = [0, 0, 0.1, 0.3, 0], [1, 0, 0, 0, 0], np.array([[[0.1, 0, 0], [2, 0, 0]]])
    for spheres in ([near, far], [far, near]):
        np.testing.assert_allclose(lift(spheres, two_points), lift(spheres[:1], two_points))


def test_a_vector_unit_follows_its_equations():
    torch.manual_seed(0)
    unit, vectors = VectorUnit(5, 6).double().eval().requires_grad_(False), torch.randn(4, 9, 5).double()
    unit.norm.weight.normal_()
    unit.norm.bias.normal_()
    mapped, directions = vectors @ unit.linear.weight.T, vectors @ unit.directions.weight.T
    lengths = mapped.norm(dim=0) + 1e-6
    mapped = mapped / lengths * unit.norm(lengths)
    along = (mapped * directions).sum(0)
    clipped = torch.where(along >= 0, mapped, mapped - along / (directions.square().sum(0) + 1e-6) * directions)
    torch.testing.assert_close(torch.stack(unit(list(vectors))), 0.2 * mapped + 0.8 * clipped)


@pytest.mark.parametrize("determinant", [1, -1])
def test_vector_layers_commute_with_orthogonal_maps_unless_given_a_bias(determinant):
    torch.manual_seed(0)
    stage, vectors = VectorEdges(3, 5, units=2).double().eval(), torch.randn(4, 2, 12, 3).double()
    turn = torch.from_numpy(orthogonal(4, determinant))

    def commutes():
        before = torch.stack(stage(list(torch.tensordot(turn, vectors, 1)), 4))
        return torch.allclose(before, torch.tensordot(turn, torch.stack(stage(list(vectors), 4)), 1))

    assert commutes()
    stage.first.linear.bias = torch.nn.Parameter(torch.ones(5).double())
    assert not commutes()


@pytest.mark.parametrize("binary", [True, False], ids=["1bit", "float"])
@pytest.mark.parametrize("task", ["classify", "parts"])
@torch.no_grad()
def test_logits_ignore_rotation_reflection_and_order(task, binary):
    net = settled("tetrasphere", task, binary, points=48).double()
    clouds, category, order = torch.from_numpy(blobs(2, 48)).double(), torch.arange(2), torch.randperm(48)
    logits = net(clouds, category)
    assert (logits[0] - logits[1]).abs().max() > 0.01
    turns = torch.from_numpy(np.stack([orthogonal(3, 1), orthogonal(3, -1)]))
    torch.testing.assert_close(net(clouds[:, order] @ turns, category), logits[:, order] if task == "parts" else logits)


def test_invariants_measure_along_the_principal_axes():
    random = np.random.default_rng(0)
    # A skewed slab, turned: its own coordinates should come back, and its normal should lie along the third axis.
    own = np.column_stack([random.exponential(0.3, 2000) - 0.3, random.uniform(-0.25, 0.25, 2000), np.zeros(2000)])
    xyz = torch.from_numpy(own @ orthogonal(3, -1))[None]
    found = invariants.point_invariants(xyz, xyz[:, :50], 20)[0].numpy()
    np.testing.assert_allclose(found[:, 1:4], np.abs(own[:50]), atol=0.02)
    np.testing.assert_allclose(found[:, 4], own[:50, 0], atol=0.02)
    np.testing.assert_allclose(found[:, 15:18], [[0, 0, 1]] * 50, atol=0.03)


def test_invariants_of_a_scan_padded_with_repeats_survive_a_rotation_in_float32():
    scan = np.tile(blobs(1, 12), (1, 15, 1))
    plain, turned = (torch.from_numpy(xyz).float() for xyz in (scan, scan @ orthogonal(3, 1)))
    found = [invariants.point_invariants(xyz, xyz, 20) for xyz in (plain, turned)]
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)


@pytest.mark.parametrize("binary", [True, False], ids=["1bit", "float"])
def test_zero_vectors_give_finite_outputs_and_gradients(binary):
    net = untrained("tetrasphere", binary=binary)
    logits = net(torch.from_numpy(np.stack([np.resize(cloud, (24, 3)) for cloud in degenerate_clouds().values()])))
    logits.square().sum().backward()
    assert logits.isfinite().all() and all(parameter.grad.isfinite().all() for parameter in net.parameters())


@pytest.mark.parametrize(
    ("sizes", "count"),
    [({"classes": 40}, 2_899_830), ({"classes": 50, "task": "segment", "categories": 16}, 1_306_090)],
)
def test_parameters_are_as_many_as_published(sizes, count):
    net = poem_models.create("tetrasphere", binary=False, spheres=4, **sizes)
    assert sum(parameter.numel() for parameter in net.parameters()) == count + 5 * 4
