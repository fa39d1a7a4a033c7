"""Time a network's float32 and int8 twins in ONNX Runtime, given only the layers that an artifact lists.

The twin is the usual real-valued form: channels first, each product a Conv with a bias and a ReLU, and a max-pool
wherever the rows become fewer. Sampling, neighbour search and gathering are left out, so for a network that has them
the time is a lower bound, and a speed-up worked out from it is on the low side.

The int8 twin is what static quantisation by channel makes of it at best: bytes from the first layer to the last, with
each ReLU folded into the clamp of its product.
"""

import os
import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from poem_runtime.format.records import Layer

SECONDS = 0.5
FEWEST_RUNS = 3

Feeds = dict[str, NDArray[Any]]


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
    return _median_ms(*float_twin(layers, points))


def time_int8_twin(layers: Sequence[Layer], points: int) -> float:
    return _median_ms(*int8_twin(layers, points))


def _median_ms(model: onnx.ModelProto, feeds: Feeds) -> float:
    """On one thread, in CPU time, so that a busy machine cannot slow the twin."""
    session = open_session(model)
    session.run(None, feeds)
    times: list[float] = []
    while len(times) < FEWEST_RUNS or sum(times) < SECONDS:
        start = time.thread_time()
        session.run(None, feeds)
        times.append(time.thread_time() - start)
    return 1e3 * statistics.median(times)


def _twin(layers: Sequence[Layer], points: int, int8: bool) -> tuple[onnx.ModelProto, Feeds]:
    """The twin with random weights, and inputs for it. A layer that does not follow from the last gets a new input."""
    random = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []
    feeds: Feeds = {}
    results: list[str] = []
    current, channels, rows = "", 0, 0

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"{op}{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def constant(values: Any, kind: type = np.float32) -> str:
        weights.append(numpy_helper.from_array(np.asarray(values, kind), f"weights{len(weights)}"))
        return str(weights[-1].name)

    # The scale and zero point of every activation.
    byte_scale = (constant(1 / 64), constant(0, np.uint8)) if int8 else ()

    def product(x: str, layer: Layer) -> str:
        drawn = random.standard_normal((layer.outputs, layer.inputs, 1), np.float32)
        bias, scale = random.standard_normal(layer.outputs), 1 / np.sqrt(layer.inputs)
        if not int8:
            return add("Relu", add("Conv", x, constant(drawn * scale), constant(bias)))
        kernel = constant((16 * drawn).clip(-127, 127), np.int8)
        by_channel = constant(np.full(layer.outputs, scale / 16)), constant(np.zeros(layer.outputs), np.int8)
        return add("QLinearConv", x, *byte_scale, kernel, *by_channel, *byte_scale, constant(1000 * bias, np.int32))

    for layer in (layer for layer in layers if layer.kind != "geometry"):
        wanted = layer.multiply_adds.at(points) // (layer.inputs * layer.outputs)
        if rows > 1 and (channels, rows) != (layer.inputs, wanted):
            current, rows = add("MaxPool", current, kernel_shape=[rows]) if int8 else add("GlobalMaxPool", current), 1
        if (channels, rows) != (layer.inputs, wanted):
            results += [current] if current else []
            current = f"input{len(feeds)}"
            feeds[current] = random.standard_normal((1, layer.inputs, wanted), np.float32)
            current = add("QuantizeLinear", current, *byte_scale) if int8 else current
        current, channels, rows = product(current, layer), layer.outputs, wanted
    if current:
        results = [add("DequantizeLinear", name, *byte_scale) if int8 else name for name in (*results, current)]
    else:
        feeds["input"] = np.zeros(1, np.float32)
        results = [add("Identity", "input")]

    real = onnx.TensorProto.FLOAT
    inputs = [helper.make_tensor_value_info(name, real, array.shape) for name, array in feeds.items()]
    outputs = [helper.make_tensor_value_info(name, real, None) for name in results]
    graph = helper.make_graph(nodes, "twin", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), feeds


float_twin, int8_twin = partial(_twin, int8=False), partial(_twin, int8=True)
