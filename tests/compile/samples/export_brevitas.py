"""Writes brevitas.onnx and the answers that Brevitas 0.13.4 gives. Needs `pip install brevitas onnxoptimizer`."""

from pathlib import Path

import numpy as np
import torch
from brevitas import nn as qnn
from brevitas.export import export_qonnx
from brevitas.quant import SignedBinaryActPerTensorConst, SignedBinaryWeightPerTensorConst
from torch import nn


def binary(layer, norm, inputs, outputs, *kernel):
    return [
        qnn.QuantIdentity(act_quant=SignedBinaryActPerTensorConst),
        layer(inputs, outputs, *kernel, bias=False, weight_quant=SignedBinaryWeightPerTensorConst),
        norm(outputs, momentum=1.0),
    ]


torch.manual_seed(0)
net = nn.Sequential(
    qnn.QuantIdentity(bit_width=8),
    qnn.QuantConv1d(3, 24, 1, weight_bit_width=8),
    nn.BatchNorm1d(24, momentum=1.0),
    *binary(qnn.QuantConv1d, nn.BatchNorm1d, 24, 33, 1),
    *binary(qnn.QuantConv1d, nn.BatchNorm1d, 33, 40, 1),
    nn.MaxPool1d(32),
    nn.Flatten(),
    nn.BatchNorm1d(40, momentum=1.0),
    *binary(qnn.QuantLinear, nn.BatchNorm1d, 40, 16),
    nn.Linear(16, 5),
)
clouds = torch.randn(8, 3, 32) * torch.rand(8, 3, 1)
with torch.no_grad():
    net(clouds)
    logits = net.eval()(clouds)
here = Path(__file__).parent
export_qonnx(net, clouds[:1], str(here / "brevitas.onnx"), dynamo=False)
np.savez(here / "brevitas.npz", clouds=clouds, logits=logits)
