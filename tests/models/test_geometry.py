"""Each operator's three forms (compiled kernel, plain PyTorch, ONNX function body) against loops in NumPy."""

import numpy as np
import onnx
import pytest
import torch

from poem_compile.verify.twin import open_session
from poem_models import geometry
from poem_models.geometry_onnx import add_functions
from poem_runtime.errors import PoemError

RADIUS, CENTRES, NEIGHBOURS = 0.5, 9, 6
OFFSETS = np.random.default_rng(0).uniform(-0.3, 0.3, (11, 3)).astype(np.float32)


def make_cloud(kind):
    rng = np.random.default_rng(1)
    cloud = {
        "random": lambda: rng.uniform(-1, 1, (3, 70, 3)),
        # Steps of a quarter tie often, and put points exactly on the ball's boundary.
        "grid": lambda: rng.integers(-3, 4, (2, 65, 3)) / 4,
        # Distances equal in exact arithmetic, where the order of float additions picks the winner.
        "fine grid": lambda: rng.integers(-5, 6, (2, 100, 3)) / 127,
        "repeated": lambda: np.tile(rng.uniform(-1, 1, (2, 4, 3)), (1, 5, 1)),
        "few": lambda: rng.uniform(-0.4, 0.4, (2, 2, 3)),
        "single": lambda: rng.uniform(-1, 1, (1, 1, 3)),
    }[kind]()
    return cloud.astype(np.float32)


def squares(points, query):
    return sum((points[:, channel] - query[channel]) ** 2 for channel in range(points.shape[1]))


def padded(found, count):
    return [*found[:count], *[found[0]] * (count - len(found))]


def slow_farthest(xyz):
    picks = [np.argmax(squares(xyz, np.zeros(3, np.float32)))]
    while len(picks) < CENTRES:
        picks.append(np.argmax(np.min([squares(xyz, xyz[pick]) for pick in picks], axis=0)))
    return picks


def slow_ball(xyz, centre):
    distances = squares(xyz, centre)
    inside = np.flatnonzero(distances <= np.float32(RADIUS) ** 2)
    return padded(inside if len(inside) else [np.argmin(distances)], NEIGHBOURS)


def slow_nearest(points, query, count=NEIGHBOURS):
    distances = squares(points, query)
    return padded(sorted(range(len(points)), key=lambda i: (distances[i], i)), count)


def slow_interpolate(fine, coarse, features):
    index = slow_nearest(coarse, fine, 3)
    return np.average(features[index], axis=0, weights=1 / (squares(coarse[index], fine).astype(float) + 1e-8))


def expected_for(xyz, features):
    centres = xyz[slow_farthest(xyz)]
    signs = np.where(features > 0, 1, -1)
    lifted = np.column_stack([xyz, xyz[:, 0]])
    near = [slow_nearest(xyz, point) for point in xyz]
    return {
        "farthest": slow_farthest(xyz),
        "ball": [slow_ball(xyz, centre) for centre in centres],
        "empty ball": [slow_ball(xyz, centre + np.float32(3)) for centre in centres],
        "nearest": near,
        "nearest of four channels": [slow_nearest(lifted, point) for point in lifted],
        "nearest features": [slow_nearest(features, point) for point in features],
        "hamming": [slow_nearest(signs, point) for point in signs],
        "mean": features[near].mean(axis=1),
        "interpolate": [slow_interpolate(point * np.float32(0.5), xyz, features) for point in centres],
        "field": np.linalg.norm(xyz[:, None, None].astype(float) + OFFSETS[:, None] - xyz, axis=3).min(axis=2),
    }


class EveryOperator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offsets", torch.from_numpy(OFFSETS))

    def forward(self, xyz, features):
        picks = geometry.farthest_points(xyz, CENTRES)
        centres = geometry.group(xyz, picks)
        near = geometry.nearest(xyz, xyz, NEIGHBOURS)
        lifted = torch.cat([xyz, xyz[..., :1]], dim=2)
        return (
            picks,
            geometry.ball_query(xyz, centres, RADIUS, NEIGHBOURS),
            geometry.ball_query(xyz, centres + 3, RADIUS, NEIGHBOURS),
            near,
            geometry.nearest(lifted, lifted, NEIGHBOURS),
            geometry.nearest(features, features, NEIGHBOURS),
            geometry.nearest(features, features, NEIGHBOURS, hamming=True),
            geometry.mean_pool(geometry.group(features, near)),
            geometry.interpolate(centres * 0.5, xyz, features),
            geometry.distance_field(xyz, self.offsets),
        )


@pytest.fixture(scope="module")
def exported():
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    example = (torch.rand(2, 17, 3), torch.rand(2, 17, 7))
    program = torch.onnx.export(EveryOperator().eval(), example, dynamic_shapes=(sizes, sizes), verbose=False)
    model = program.model_proto
    add_functions(model)
    return model


@pytest.fixture(scope="module")
def session(exported):
    return open_session(exported)


@pytest.mark.parametrize("form", ["kernel", "torch", "onnx"])
@pytest.mark.parametrize("kind", ["random", "grid", "fine grid", "repeated", "few", "single"])
def test_operators_follow_their_rules(form, kind, session, monkeypatch):
    xyz = make_cloud(kind)
    # Small whole numbers, zero among them, make wide distances exact and tie them often.
    features = np.random.default_rng(2).integers(-2, 3, (*xyz.shape[:2], 7)).astype(np.float32)
    if form == "torch":
        monkeypatch.setattr(geometry, "_compiled", lambda *tensors: False)
        monkeypatch.setattr(geometry, "_DISTANCES_AT_ONCE", 2000)
    if form == "onnx":
        found = session.run(None, {"xyz": xyz, "features": features})
    else:
        found = [output.numpy() for output in EveryOperator()(torch.from_numpy(xyz), torch.from_numpy(features))]
    for cloud in range(len(xyz)):
        for output, (name, expected) in zip(found, expected_for(xyz[cloud], features[cloud]).items(), strict=True):
            np.testing.assert_allclose(output[cloud], expected, rtol=0, atol=2e-6, err_msg=name)


def test_each_call_is_one_node_and_the_file_is_valid(exported):
    onnx.checker.check_model(exported, full_check=True)
    nodes = [node.op_type for node in exported.graph.node if node.domain == "poem"]
    assert {op: nodes.count(op) for op in nodes} == {
        "FarthestPoints": 1,
        "Group": 2,
        "BallQuery": 2,
        "Nearest": 4,
        "Interpolate": 1,
        "DistanceField": 1,
    }


def test_sampling_does_not_depend_on_the_order_of_the_points():
    xyz = torch.from_numpy(make_cloud("random"))
    shuffled = xyz.flip(1)
    picked = [geometry.group(cloud, geometry.farthest_points(cloud, 20)) for cloud in (xyz, shuffled)]
    assert torch.equal(*picked)


def test_gradients_reach_grouped_and_interpolated_features():
    xyz = torch.from_numpy(make_cloud("random")[:2, :8]).double()
    features = xyz.sin().requires_grad_()
    assert torch.autograd.gradcheck(lambda f: geometry.group(f, geometry.nearest(xyz, xyz, 3)), features)
    assert torch.autograd.gradcheck(lambda f: geometry.interpolate(xyz / 2, xyz, f), features)


def test_the_field_is_bounded_smooth_and_falls_as_points_are_added():
    xyz, offsets = torch.from_numpy(make_cloud("random")), torch.from_numpy(OFFSETS)
    field = geometry.distance_field(xyz, offsets)
    assert (field >= 0).all() and (field <= offsets.norm(dim=1) + 1e-6).all()
    assert ((field[..., None] - field[..., None, :]).abs() <= torch.cdist(offsets, offsets) + 1e-6).all()
    assert (field[:, :30] <= geometry.distance_field(xyz[:, :30], offsets) + 1e-6).all()
    torch.testing.assert_close(geometry.distance_field(xyz.repeat(1, 2, 1), offsets)[:, :70], field)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: geometry.farthest_points(x.mT, 2), r"\(batch, points, 3\), found \(2, 3, 5\)"),
        (lambda x: geometry.farthest_points(x[:, :0], 2), "at least one point"),
        (lambda x: geometry.nearest(x, x, 0), "count of 1 or more"),
        (lambda x: geometry.nearest(x, x[:1], 2), "batches of 2 and of 1"),
        (lambda x: geometry.ball_query(x, x, -1.0, 2), "radius of 0 or more"),
        (lambda x: geometry.group(x, torch.tensor([[5], [0]])), "from 0 to 4"),
        (lambda x: geometry.distance_field(x, x), r"offsets of shape \(m, 3\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(PoemError, match=message):
        call(torch.zeros(2, 5, 3))
