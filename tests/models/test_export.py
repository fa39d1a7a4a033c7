import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import poem_models
from poem_compile.verify.twin import open_session
from poem_models.layers import BinaryLinear, Linear
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Description


class ChannelsFirst(nn.Module):
    """A float classifier as it is commonly written."""

    def __init__(self):
        super().__init__()
        self.points = nn.Sequential(nn.Conv1d(3, 16, 1), nn.ReLU(), nn.Conv1d(16, 33, 1), nn.BatchNorm1d(33), nn.ReLU())
        self.image = nn.Conv2d(33, 40, 1, bias=False)
        self.head = nn.Sequential(nn.Linear(40, 20), nn.ReLU(), nn.Linear(20, 2))

    def forward(self, x):
        return self.head(self.image(self.points(x).unsqueeze(-1)).amax((2, 3)))


def binary_names(module):
    return [name for name, layer in module.named_modules() if isinstance(layer, BinaryLinear)]


def run_onnx(model, **inputs):
    return open_session(model).run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[0]


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    net = poem_models.create("pointnet", 5, "segment", channels=6)
    net.description = Description("rooms", "segment", tuple("abcde"))
    nn.init.uniform_(net.align_points.entries.scale)
    net(torch.randn(4, 30, 6))
    model = poem_models.to_onnx(net)
    assert net.training
    return net.eval(), model


@pytest.mark.parametrize("shape", [(1, 1, 6), (3, 37, 6)])
def test_the_export_runs_at_any_size(exported, shape):
    net, model = exported
    points = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(run_onnx(model, points=points), net(points).detach(), atol=1e-4)


def test_the_export_is_valid_named_and_described(exported):
    net, model = exported
    onnx.checker.check_model(model, full_check=True)
    assert Description.from_json(json.loads(model.metadata_props[0].value)) == net.description
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    products = {node.name: constants.get(node.input[1]) for node in model.graph.node if node.op_type == "MatMul"}
    assert {name for name, layer in net.named_modules() if isinstance(layer, Linear)} <= products.keys()
    for name in binary_names(net):
        assert set(np.unique(products[name])) == {-1, 1}
    assert __file__.encode() not in model.SerializeToString()


def test_binarize_keeps_the_ends_and_the_named_layers_real():
    original = ChannelsFirst()
    assert binary_names(poem_models.binarize(original)) == ["points.2", "image", "head.0"]
    assert binary_names(poem_models.binarize(original, keep=["head", "im*"])) == ["points.2"]
    assert len(binary_names(poem_models.binarize(original, keep_ends=False))) == 5
    assert binary_names(original) == []
    with pytest.raises(PoemError, match=r"'tail', but the layers are points\.0"):
        poem_models.binarize(original, keep=["tail"])
    with pytest.raises(PoemError, match="no layer to binarize"):
        poem_models.binarize(nn.Sequential(nn.Conv1d(3, 4, 1), nn.Conv1d(4, 4, 3), nn.Conv1d(4, 4, 1)))


def test_a_binarized_network_learns_in_a_plain_loop_and_exports():
    torch.manual_seed(0)
    net = poem_models.binarize(ChannelsFirst())
    labels = torch.arange(32) % 2
    points = torch.randn(32, 3, 24)
    points[labels == 1, 2] *= 0.1
    optimizer, update = torch.optim.Adam(net.parameters(), 0.01), poem_models.PoemUpdate(net)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(points), labels).backward()
        optimizer.step()
        update.step(optimizer)
    logits = net.eval()(points).detach()
    assert (logits.argmax(1) == labels).float().mean() > 0.9
    np.testing.assert_allclose(run_onnx(poem_models.to_onnx(net), points=points), logits, atol=1e-4)


def test_a_module_that_takes_no_cloud_is_refused():
    with pytest.raises(PoemError, match="takes neither"):
        poem_models.to_onnx(nn.Bilinear(2, 2, 2))


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda features, logits: (features, None, logits), ["output0", "output1"]),
        (lambda features, logits: {"features": features, "scores": logits}, ["features", "scores"]),
        (lambda features, logits: [logits], ["logits"]),
    ],
)
def test_only_a_lone_output_is_called_logits(pack, names):
    class Several(nn.Linear):
        def forward(self, x):
            features = x.amax(1)
            return pack(features, super().forward(features))

    assert [value.name for value in poem_models.to_onnx(Several(3, 2)).graph.output] == names
