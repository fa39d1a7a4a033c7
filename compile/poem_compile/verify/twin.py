"""Time a network's float twin in ONNX Runtime, given only the layers that an artifact lists.

The twin is the usual real-valued form: channels first, each product a Conv with a bias and a ReLU, and a max-pool
wherever the rows become fewer. Sampling, neighbour search and gathering are left out, so for a network that has them
the time is a lower bound, and a speed-up worked out from it is on the low side.
"""

import os
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from poem_runtime.format.records import Layer

SECONDS = 0.5
FEWEST_RUNS = 3


def open_session(model: onnx.ModelProto, optimised: bool = True) -> Any:
    """A quiet session on one thread. Without optimisation, it rounds each step as the graph spells it."""
    # ONNX Runtime reports its use to its makers unless this is set before it loads.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def time_float_twin(layers: Sequence[Layer], points: int) -> float:
    """The median on one thread, in milliseconds of CPU time, so that a busy machine cannot slow the twin."""
    model, feeds = float_twin(layers, points)
    session = open_session(model)
    session.run(None, feeds)
    times: list[float] = []
    while len(times) < FEWEST_RUNS or sum(times) < SECONDS:
        start = time.thread_time()
        session.run(None, feeds)
        times.append(time.thread_time() - start)
    return 1e3 * statistics.median(times)


def float_twin(layers: Sequence[Layer], points: int) -> tuple[onnx.ModelProto, dict[str, NDArray[Any]]]:
    """The twin with random weights, and inputs for it. A layer that does not follow from the last gets a new input."""
    random = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []
    feeds: dict[str, NDArray[Any]] = {}
    results: list[str] = []
    current, channels, rows = "", 0, 0

    def add(op: str, *inputs: str) -> str:
        nodes.append(helper.make_node(op, inputs, [f"{op}{len(nodes)}"]))
        return str(nodes[-1].output[0])

    def constant(*shape: int) -> str:
        values = random.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))
        weights.append(numpy_helper.from_array(values, f"weights{len(weights)}"))
        return str(weights[-1].name)

    for layer in (layer for layer in layers if layer.kind != "geometry"):
        wanted = layer.multiply_adds.at(points) // (layer.inputs * layer.outputs)
        if rows > 1 and (channels, rows) != (layer.inputs, wanted):
            current, rows = add("GlobalMaxPool", current), 1
        if (channels, rows) != (layer.inputs, wanted):
            results += [current] if current else []
            current = f"input{len(feeds)}"
            feeds[current] = random.standard_normal((1, layer.inputs, wanted), np.float32)
        product = add("Conv", current, constant(layer.outputs, layer.inputs, 1), constant(layer.outputs))
        current, channels, rows = add("Relu", product), layer.outputs, wanted
    if not current:
        feeds["input"] = np.zeros(1, np.float32)
        current = add("Identity", "input")

    real = onnx.TensorProto.FLOAT
    inputs = [helper.make_tensor_value_info(name, real, array.shape) for name, array in feeds.items()]
    outputs = [helper.make_tensor_value_info(name, real, None) for name in [*results, current]]
    graph = helper.make_graph(nodes, "twin", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), feeds
