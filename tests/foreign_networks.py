"""Networks written as other people write them, and the means to export them and run them in ONNX Runtime."""

import io
import warnings

import numpy as np
import onnx
import onnx.parser
import torch
from torch import nn
from torch.nn import functional

from poem_compile.verify.twin import open_session

WIDTHS = (20, 33, 70, 24)  # none a multiple of a word or a vector


class FloatLayer(nn.Sequential):
    def __init__(self, inputs, outputs, per_point=True, activated=True):
        product = nn.Conv1d(inputs, outputs, 1) if per_point else nn.Linear(inputs, outputs)
        super().__init__(product, nn.BatchNorm1d(outputs), *[nn.ReLU()][:activated])


class TNet(nn.Module):
    def __init__(self, size, widths):
        super().__init__()
        self.size = size
        self.points = nn.Sequential(FloatLayer(size, widths[0]), FloatLayer(widths[0], widths[2]))
        self.cloud = nn.Sequential(FloatLayer(widths[2], widths[3], False), nn.Linear(widths[3], size * size))

    def forward(self, x):
        pooled = torch.max(self.points(x), 2, keepdim=True)[0].view(-1, self.points[1][0].out_channels)
        identity = torch.eye(self.size).view(1, -1).repeat(x.size(0), 1)
        return (self.cloud(pooled) + identity).view(-1, self.size, self.size)


class FloatPointNet(nn.Module):
    """Channels first, with both T-Nets. It also returns the second matrix, for the training loss."""

    def __init__(self, segment=False, widths=WIDTHS):
        super().__init__()
        self.segment = segment
        self.align_points, self.align_features = TNet(3, widths), TNet(widths[0], widths)
        self.embed = FloatLayer(3, widths[0])
        self.encode = nn.Sequential(FloatLayer(*widths[:2]), FloatLayer(*widths[1:3], activated=False))
        self.hidden = FloatLayer(widths[2] + widths[0] * segment, widths[3], segment)
        self.dropout = nn.Dropout()
        self.score = nn.Conv1d(widths[3], 7, 1) if segment else nn.Linear(widths[3], 7)

    def forward(self, x):
        batch, _, count = x.size()
        x = self.embed(torch.bmm(x.transpose(2, 1), self.align_points(x)).transpose(2, 1))
        matrix = self.align_features(x)
        local = torch.bmm(matrix.transpose(1, 2), x)
        pooled = self.encode(local).max(2)[0]
        if not self.segment:
            return functional.log_softmax(self.score(self.dropout(self.hidden(pooled))), dim=1), matrix
        scores = self.score(self.hidden(torch.cat([pooled.unsqueeze(2).repeat(1, 1, count), local], 1)))
        scores = functional.log_softmax(scores.transpose(2, 1).contiguous().view(-1, 7), dim=-1)
        return scores.view(batch, count, 7), matrix


class RecoveredScaleLinear(nn.Linear):
    """BiPointNet's layer: centred and signed weights, one learned scale, and three-valued signs."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, bias=False)
        self.scale = nn.Parameter(torch.tensor(0.37))

    def forward(self, x):
        return functional.linear(torch.sign(x), torch.sign(self.weight - self.weight.mean()) * self.scale)


class BiPointNet(nn.Module):
    """Channels last, with the points of all clouds in one table, hardtanh, and an offset after the pool."""

    def __init__(self, widths=WIDTHS, activation=nn.Hardtanh, offset=-1.9):
        super().__init__()
        self.offset = offset
        layers = [nn.Linear(3, widths[0]), *map(RecoveredScaleLinear, widths, widths[1:])]
        units = [nn.Sequential(layer, nn.BatchNorm1d(layer.out_features), activation()) for layer in layers]
        self.points = nn.Sequential(*units[:2], units[2][:2])
        self.cloud = nn.Sequential(*units[3:], nn.Linear(widths[-1], 7))

    def forward(self, x):
        features = self.points(x.reshape(-1, 3)).view(x.size(0), x.size(1), -1)
        return self.cloud(features.max(1)[0] + self.offset)


def clouds(shape, seed=0):
    """Random clouds that differ in extent, so that their pooled features differ."""
    random = np.random.default_rng(seed)
    return (random.normal(size=shape) * random.uniform(0.3, 1, (shape[0], *[1] * (len(shape) - 1)))).astype(np.float32)


def prepared(make, shape):
    """A seeded network in eval mode, with batch statistics from real inputs and some negative gains."""
    torch.manual_seed(0)
    net = make()
    with torch.no_grad():
        for layer in net.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.normal_(0.7, 0.6)
                layer.bias.normal_(0, 0.3)
        net(torch.from_numpy(clouds((16, *shape[1:]), seed=1)))
    return net.eval()


def exported(net, shape, dynamo=False, symbolic=(), opset=None):
    example, axes = (torch.zeros(shape),), {axis: f"size{axis}" for axis in symbolic}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            return torch.onnx.export(net, example, dynamic_shapes=(axes,), dynamo=True, verbose=False).model_proto
        file = io.BytesIO()
        torch.onnx.export(
            net, example, file, input_names=["x"], dynamic_axes={"x": axes}, opset_version=opset, dynamo=False
        )
    return onnx.load_from_string(file.getvalue())


def parsed(body, inputs="float[B, N, 4] x", opset=18, **constants):
    """A model from ONNX's text form. Its output is `y`, and its nodes are named after their outputs."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g ({inputs}) => (y) {{ {body} }}')
    for name, values in constants.items():
        array = np.asarray(values)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(array.astype(np.float32) if array.dtype.kind == "f" else array, name)
        )
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def in_onnx_runtime(model, *inputs):
    session = open_session(model, optimised=False)
    return session.run(None, {entry.name: array for entry, array in zip(session.get_inputs(), inputs, strict=True)})[0]
