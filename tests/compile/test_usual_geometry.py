"""Neighbour search in plain PyTorch, recognised in the exported graph."""

import numpy as np
import pytest
import torch
from torch import nn

import poem_compile
import poem_models
import poem_runtime
import usual_code
from foreign_networks import clouds, exported, in_onnx_runtime, prepared
from imported_graphs import assert_matches, operators, run_imported
from poem_compile.compare import compare
from poem_compile.frontend import import_onnx
from poem_runtime.errors import PoemError
from usual_code import index_points, square_distance


class Written(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def lengths(x):
    return (x * x).sum(-1)


def closest(table, **options):
    return table.topk(4, largest=False, **options)[1]


def gathered(x, index):
    flat = index.reshape(x.shape[0], -1)[..., None].expand(-1, -1, x.shape[-1])
    return torch.gather(x, 1, flat).reshape(*index.shape, -1)


def gathered_for_each(x, index):
    return torch.gather(x[:, None].expand(-1, x.shape[1], -1, -1), 2, index[..., None].expand(-1, -1, -1, 3))


def interpolated(x):
    distances, index = torch.cdist(x + 0.1, x).sort(dim=-1)
    return index_points(x, index[:, :, :3]) / distances[:, :, :3, None]


SEARCHES = {
    "expanded": lambda x: index_points(x, closest(square_distance(x + 0.1, x))),
    "differences": lambda x: gathered(x, closest(((x[:, :, None] - x[:, None]) ** 2).sum(-1))),
    "norm": lambda x: gathered_for_each(x, closest((x[:, :, None] - x[:, None]).norm(dim=-1))),
    "einsum": lambda x: gathered(x, closest(lengths(x)[:, None] - torch.einsum("bnc,bmc->bnm", 2 * x, x))),
    "by columns": lambda x: gathered(x, closest(square_distance(x, x * 0.5), dim=1).transpose(1, 2)),
    "sorted": interpolated,
}


@pytest.mark.parametrize(("batch", "symbolic"), [(1, ()), (3, ()), (2, (0, 1))])
@pytest.mark.parametrize("name", SEARCHES)
def test_a_table_of_distances_becomes_a_search(name, batch, symbolic):
    shape = (batch, 30, 3)
    model = exported(Written(lambda x: SEARCHES[name](x).sum(2)), shape, symbolic=symbolic, opset=17)
    assert operators(assert_matches(model, clouds(shape), tolerance=2e-4)).count("Nearest") == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: gathered(x, square_distance(x, x).topk(4)[1]),
        lambda x: gathered(x, (x @ x.transpose(1, 2)).topk(4)[1]),
        lambda x: gathered(x, closest(lengths(x)[:, :, None] - 2 * x @ x.transpose(1, 2))),
        lambda x: gathered(x, closest(lengths(x + 1)[:, None] - 2 * x @ x.transpose(1, 2))),
        lambda x: gathered(x, closest(square_distance(x, x).clamp(min=0.5))),
        lambda x: (lengths(x)[:, None] - 2 * x @ x.transpose(1, 2)).topk(4, largest=False)[0],
        lambda x: x.reshape(-1, 3)[closest(square_distance(x, x))],
    ],
    ids=["farthest", "products", "wrong side", "other table", "clamped", "not distances", "no offsets"],
)
def test_what_is_no_search_for_the_nearest_is_refused(function):
    model = exported(Written(lambda x: function(x).sum(2)), (2, 30, 3), symbolic=(0, 1), opset=17)
    with pytest.raises(PoemError, match="replace_geometry"):
        import_onnx(model)


def test_dgcnn_compiles_as_it_is_and_verifies():
    shape = (2, 3, 40)
    source = exported(prepared(usual_code.DGCNN, shape), shape, symbolic=(0, 2), opset=13)
    model, points = poem_runtime.load(poem_compile.compile(source)), clouds((3, 3, 57))
    np.testing.assert_allclose(model(points), in_onnx_runtime(source, points), atol=1e-4)
    assert not compare(model, source, points.transpose(0, 2, 1)).fault


@pytest.mark.parametrize(("name", "channels", "fixed"), [("PointNet2Scenes", 9, None), ("PointMLP", 3, 48)])
def test_a_usual_network_needs_one_added_line(name, channels, fixed):
    code, shape = usual_code.fresh_copy(), (2, channels, 48)
    net = poem_models.replace_geometry(prepared(getattr(code, name), shape))
    imported = import_onnx(poem_models.to_onnx(net, torch.zeros(shape)))
    assert imported.input_layout.points == fixed
    points = clouds((3, channels, fixed or 70))
    expected = net(torch.from_numpy(points))
    expected = expected[0] if isinstance(expected, tuple) else expected
    np.testing.assert_allclose(run_imported(imported, points), expected.detach(), atol=1e-4)


def test_an_average_pool_of_a_transposed_table():
    """PyTorch restrides the result, and its exporter writes that as a gather by each cloud's number."""
    model = poem_models.to_onnx(Written(lambda x: nn.functional.adaptive_avg_pool1d(x.mT, 1)))
    assert "Range" in {node.op_type for node in model.graph.node}
    assert operators(assert_matches(model, clouds((3, 20, 3)))) == ["Pool"]


def test_a_refusal_names_the_users_line():
    class Attention(nn.Module):
        def forward(self, x):
            return (x @ x.mT).softmax(-1) @ x

    line = Attention.forward.__code__.co_firstlineno + 1
    with pytest.raises(PoemError, match=rf"MatMul, from test_usual_geometry\.py:{line}\).*every point.*Softmax"):
        import_onnx(poem_models.to_onnx(Attention()))
