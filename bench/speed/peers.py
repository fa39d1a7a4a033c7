"""The real-valued peers, each on one thread, with fixed shapes and a batch of one, which suits them best."""

import logging
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import openvino
import torch
from onnxruntime import quantization
from torch import nn

from poem_compile.verify.twin import open_session
from poem_models.networks.pointnet2 import MULTI_SCALE, SINGLE_SCALE
from speed import usual_networks as usual
from speed.cache import cached
from speed.timing import Contender, Rival

ONNX_RUNTIME = "ONNX Runtime float32"
PYTORCH = "PyTorch float32"
CLOUDS = 8  # a peer's time does not depend on the data
# Folding the activations in speeds some engines and networks up by a third and slows others as much, so both are tried.
QUANTISED = (["Conv", "Gemm"], ["Conv", "Gemm", "Relu", "LeakyRelu"])

Inputs = list[np.ndarray]


@dataclass(frozen=True)
class Peer:
    create: Callable[[], nn.Module]
    extra_inputs: Callable[[torch.Tensor], list[torch.Tensor]] = lambda cloud: []

    def inputs(self, clouds: np.ndarray) -> list[Inputs]:
        batches = torch.from_numpy(clouds[:CLOUDS, None])
        return [[np.ascontiguousarray(x) for x in (cloud.mT, *self.extra_inputs(cloud))] for cloud in batches]


PEERS = {
    "pointnet": Peer(usual.pointnet),
    "pointnet-lite": Peer(usual.pointnet_lite),
    "pointnet-parts": Peer(usual.PointNetParts, lambda cloud: [torch.eye(16)[:1]]),
    "pointnet2": Peer(lambda: usual.PointNet2(SINGLE_SCALE), lambda x: usual.pointnet2_indices(SINGLE_SCALE, x)),
    "pointnet2-msg": Peer(lambda: usual.PointNet2(MULTI_SCALE), lambda x: usual.pointnet2_indices(MULTI_SCALE, x)),
    "dgcnn": Peer(usual.DGCNN),
}


def seeded(create: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    return create().eval()


def exported(name: str, create: Callable[[], nn.Module], example: Inputs, code: Path = Path(usual.__file__)) -> Path:
    def write(path: Path) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(seeded(create), tuple(map(torch.from_numpy, example)), path, dynamo=False)

    shapes = [array.shape for array in example]
    return cached(f"{name}-peer.onnx", [code], write, torch.__version__, shapes)


def quantised(name: str, model: Path, inputs: Sequence[Inputs], operators: list[str]) -> Path:
    """Static int8, per channel, of these operators alone. With every operator quantised, OpenVINO crashes."""

    class Calibration(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            names = [entry.name for entry in onnx.load(model).graph.input]
            self.feeds = (dict(zip(names, arrays, strict=True)) for arrays in inputs[:2])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    def write(path: Path) -> None:
        logging.disable(logging.WARNING)
        try:
            quantization.quantize_static(
                model,
                path,
                Calibration(),
                op_types_to_quantize=operators,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
            )
        finally:
            logging.disable(logging.NOTSET)

    return cached(f"{name}-int8-{'-'.join(operators)}.onnx", [model, Path(__file__)], write)


def in_onnx_runtime(model: Path, inputs: Sequence[Inputs]) -> Contender:
    session = open_session(onnx.load(model))
    names = [entry.name for entry in session.get_inputs()]
    return Rival(lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0], inputs)


def in_openvino(model: Path, inputs: Sequence[Inputs]) -> Contender:
    """OpenVINO chooses its own float type, which is bfloat16 on CPUs that have it."""
    settings = {"INFERENCE_NUM_THREADS": 1, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(str(model), "CPU", settings).create_infer_request()
    return Rival(lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0], inputs)


def in_pytorch(network: nn.Module, inputs: Sequence[Inputs]) -> Contender:
    return Rival(torch.inference_mode()(lambda arrays: network(*map(torch.from_numpy, arrays)).numpy()), inputs)


def fastest(forms: Iterable[Contender]) -> Contender:
    return min(forms, key=lambda form: min(form.timed() for _ in range(4)))


def all_peers(name: str, clouds: np.ndarray) -> dict[str, Contender]:
    inputs = PEERS[name].inputs(clouds)
    real = exported(name, PEERS[name].create, inputs[0])
    int8 = [quantised(name, real, inputs, operators) for operators in QUANTISED]
    return {
        PYTORCH: in_pytorch(seeded(PEERS[name].create), inputs),
        ONNX_RUNTIME: in_onnx_runtime(real, inputs),
        "ONNX Runtime int8": fastest(in_onnx_runtime(model, inputs) for model in int8),
        "OpenVINO float": in_openvino(real, inputs),
        "OpenVINO int8": fastest(in_openvino(model, inputs) for model in int8),
    }
