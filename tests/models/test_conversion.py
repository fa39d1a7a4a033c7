import numpy as np
import pytest
import torch
from torch import nn

import poem_models
import usual_code
from foreign_networks import FloatPointNet, RecoveredScaleLinear
from imported_graphs import operators, run_imported
from poem_compile.frontend import import_onnx
from poem_models.conversion import ConvertedLinear
from poem_models.layers import BinaryLinear
from poem_runtime.errors import PoemError


def real_layers(module):
    return [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)]


def test_coordinates_are_followed_through_a_t_net(capsys):
    net = FloatPointNet()
    state = {key: x.clone() for key, x in net.state_dict().items()}
    binary = poem_models.binarize(net)
    assert real_layers(binary) == ["align_points.points.0.0", "embed.0", "score"]
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"embed.0 3 -> 20 real it reads coordinates", "score 24 -> 7 real it gives the output"} < set(lines)
    assert "hidden.0 70 -> 24 1-bit" in lines
    assert len(lines) == len(real_layers(net)) + 1
    # The trial call leaves no trace.
    assert all(part.training for part in binary.modules())
    assert torch.equal(binary.embed[1].running_mean, state["embed.1.running_mean"])
    assert all(torch.equal(x, state[key]) for key, x in net.state_dict().items())


@pytest.mark.parametrize(
    ("name", "real"),
    [
        ("PointNet2", ["sa1.mlp.0", "sa2.mlp.0", "sa3.mlp.0", "head.7"]),
        ("PointNet2Scenes", ["sa1.mlp.0", "sa2.mlp.0", "score"]),
        ("PointMLP", ["embed.0", "head.4"]),
        ("DGCNN", ["edges.0.0", "head.4"]),
    ],
)
def test_indices_and_interpolation_weights_are_not_coordinates(name, real):
    net = getattr(usual_code, name)()
    assert real_layers(poem_models.binarize(net, example=torch.rand(1, 9 if "Scenes" in name else 3, 40))) == real


class Awkward(nn.Module):
    """Its layers are defined in no helpful order, and its coordinates go by ways that gradients do not."""

    def __init__(self):
        super().__init__()
        self.kinds, self.sizes, self.spare = nn.Linear(8, 4), nn.Linear(8, 2), nn.Linear(8, 8)
        self.hidden, self.again, self.own = nn.Linear(8, 8), nn.Linear(11, 8), RecoveredScaleLinear(8, 8)
        self.first = nn.Linear(3, 8)

    def forward(self, points):
        with torch.no_grad():
            joined = points.new_zeros(*points.shape[:2], 11)
            joined[..., :3] = points
        joined[..., 3:] = self.first(points)
        features = self.hidden(self.own(self.again(joined)).amax(1))
        return {"features": features, "kind": self.kinds(features).argmax(1), "size": self.sizes(features)}


def test_every_end_stays_real_whatever_its_place(capsys):
    assert real_layers(poem_models.binarize(Awkward())) == ["kinds", "sizes", "spare", "again", "own", "first"]
    reasons = {line.split()[0]: line.partition("real")[2].strip() for line in capsys.readouterr().out.splitlines()}
    assert reasons["spare"] == "its forward is not called in eval mode"
    assert reasons["own"] == "it computes its product in its own way"


def test_a_module_that_cannot_be_called_asks_for_an_example():
    class TwoInputs(nn.Sequential):
        def forward(self, points, category):
            return super().forward(points + category[:, None])

    net = TwoInputs(nn.Linear(3, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    with pytest.raises(PoemError, match="give an input as example="):
        poem_models.binarize(net)
    assert real_layers(poem_models.binarize(net, example=(torch.rand(1, 9, 3), torch.rand(1, 3)))) == ["0", "2"]


@pytest.mark.parametrize(
    ("outputs", "expected"), [(4, [1, 2, 3, 4]), (9, [1, 2, 3, 4, 1, 2, 3, 4, 1]), (2, [2, 3]), (3, [1.5, 2.5, 3.5])]
)
def test_a_shortcut_fits_any_width(outputs, expected):
    layer = ConvertedLinear(4, outputs, axis=1, shortcut=True, pool=False, bias=False).eval()
    layer.scale.data.zero_()
    assert layer(torch.arange(1.0, 5).view(1, 4, 1)).flatten().tolist() == expected


def test_a_usual_pointnet2_learns_with_shortcuts_and_exports():
    torch.manual_seed(0)
    net = poem_models.binarize(poem_models.replace_geometry(usual_code.fresh_copy().PointNet2()), shortcuts=True)
    labels, points = torch.arange(16) % 2, torch.rand(16, 3, 40)
    points[labels == 1, 2] *= 0.1
    optimizer, update = torch.optim.Adam(net.parameters(), 0.01), poem_models.PoemUpdate(net)
    for _ in range(80):
        optimizer.zero_grad()
        nn.functional.nll_loss(net(points)[0], labels).backward()
        optimizer.step()
        update.step(optimizer)
    logits = net.eval()(points)[0].detach()
    assert (logits.argmax(1) == labels).float().mean() > 0.9
    imported = import_onnx(poem_models.to_onnx(net))
    assert operators(imported).count("Sign") == sum(isinstance(layer, BinaryLinear) for layer in net.modules()) == 8
    np.testing.assert_allclose(run_imported(imported, points[:4].numpy()), logits[:4], atol=1e-4)


# PyTorch Geometric's layer is no subclass of PyTorch's, and is known by its name and its package.
GeometricLinear = type(
    "Linear", (nn.Module,), {"__module__": "torch_geometric.nn.dense.linear", "forward": nn.Linear.forward}
)


def geometric_linear(inputs, outputs):
    layer, plain = GeometricLinear(), nn.Linear(inputs, outputs)
    layer.weight, layer.bias = plain.weight, plain.bias
    return layer


def global_mean_pool(x, batch):
    if batch is None:
        return x.mean(0, keepdim=True)
    clouds = int(batch.max()) + 1
    counts = x.new_zeros(clouds).scatter_add(0, batch, x.new_ones(x.shape[0]))
    return x.new_zeros(clouds, x.shape[1]).scatter_add(0, batch[:, None].expand_as(x), x) / counts[:, None]


class GeometricPointNet(nn.ModuleList):
    def __init__(self, segment):
        super().__init__(geometric_linear(*widths) for widths in [(3, 8), (8, 16), (16, 4)])
        self.segment = segment

    def forward(self, pos, batch):
        x = self[1](self[0](pos))
        pooled = global_mean_pool(x, batch)
        return self[2](torch.cat([x[:, :8], pooled[batch][:, 8:]], 1) if self.segment else pooled)


@pytest.mark.parametrize("segment", [False, True])
def test_a_network_in_pytorch_geometrics_style(segment):
    torch.manual_seed(0)
    net, points = poem_models.binarize(GeometricPointNet(segment)).eval(), torch.randn(20, 3)
    assert [isinstance(layer, BinaryLinear) for layer in net] == [False, True, False]
    imported = import_onnx(poem_models.to_onnx(net))
    assert [node.name for node in imported.graph if node.op_type == "Dense"] == ["0", "1", "2"]
    expected = net(points, torch.zeros(20, dtype=torch.int64)).detach()
    np.testing.assert_allclose(run_imported(imported, points.numpy()), expected, atol=1e-5)
