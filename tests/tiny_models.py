"""Small 1-bit networks written straight in ONNX, with NumPy twins. They compile quickly, with no PyTorch."""

import json
import os
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import poem_compile
from poem_compile.frontend import import_onnx
from poem_runtime.format.description import Description, Preprocessing

# The last names would break a C string, a printf format and a comment if they were pasted in unescaped.
CLASSES = ("chair", "table", "lamp", "sofa", 'q"uo\\te %s', "café */ ??/")
CLASSIFIER = Description("tiny", "classify", CLASSES, preprocessing=Preprocessing(points=96))
SEGMENTER = Description("parts", "segment", tuple("abcdef"), ("Mug", "Lamp"), (0, 2, 6), Preprocessing(points=96))


def require(program):
    """The path of a system program. In CI a missing one is a failure, and elsewhere a skip."""
    found = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return found


def clouds(count, points, channels=3, seed=0):
    """Coordinates on a coarse grid, whose products with the first layer's weights are exact in float32."""
    random = np.random.default_rng(seed)
    scales = random.integers(1, 5, (count, 1, channels))
    return (random.integers(-16, 17, (count, points, channels)) * scales / 64).astype(np.float32)


def weights(channels=3):
    random = np.random.default_rng(1)
    arrays = {
        "first": random.integers(-8, 9, (channels, 64)) / 8,
        "first_bias": (random.integers(-32, 32, 64) + 0.5) / 512,
        "second": random.choice([-1, 1], (64, 128)),
        "second_bias": random.integers(-4, 4, 128) + 0.5,
        "third": random.choice([-1, 1], (128, 128)),
        "last": random.integers(-8, 9, (128, 6)) / 64,
        "by_category": random.integers(-8, 9, (2, 6)) / 2,
        "zero": 0,
        "one": 1,
        "minus_one": -1,
    }
    return {name: np.asarray(array, np.float32) for name, array in arrays.items()}


def expected(points, category=None):
    """The classifier's logits or, given a category, the segmenter's. Then the second layer's signs."""
    w = weights(points.shape[-1])
    first = np.where(points @ w["first"] + w["first_bias"] > 0, 1, -1).astype(np.float32)
    second = np.where(first @ w["second"] + w["second_bias"] > 0, 1, -1).astype(np.float32)
    pooled = (second @ w["third"]).max(-2)
    if category is None:
        return pooled @ w["last"], second
    return second @ w["last"] + (pooled @ w["last"] / 64 + w["by_category"][category])[..., None, :], second


def onnx_model(description, channels_first_points=None):
    """With `channels_first_points`, the input has the fixed shape (1, 3, that many), as in many published graphs."""
    width = description.preprocessing.width if description else 3
    segments = description is not None and description.task == "segment"
    nodes, constants = [], weights(width) | {"axis": np.array([1]), "sixty_four": np.float32(64)}

    def node(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], f"{op}{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    def signs(x, layer):
        return node(
            "Where", node("Greater", node("Add", node("MatMul", x, layer), f"{layer}_bias"), "zero"), "one", "minus_one"
        )

    shape = [1, 3, channels_first_points] if channels_first_points else ["batch", "points", width]
    inputs = [helper.make_tensor_value_info("points", TensorProto.FLOAT, shape)]
    points = node("Transpose", "points", perm=[0, 2, 1]) if channels_first_points else "points"
    second = signs(signs(points, "first"), "second")
    logits = node("MatMul", node("ReduceMax", node("MatMul", second, "third"), "axis", keepdims=0), "last")
    if segments:
        inputs.append(helper.make_tensor_value_info("category", TensorProto.INT64, ["batch"]))
        whole = node("Add", node("Div", logits, "sixty_four"), node("Gather", "by_category", "category"))
        logits = node("Add", node("MatMul", second, "last"), node("Unsqueeze", whole, "axis"))
    output = helper.make_tensor_value_info(logits, TensorProto.FLOAT, [shape[0], *["points"] * segments, 6])
    used = {name for made in nodes for name in made.input}
    initializers = [
        numpy_helper.from_array(np.asarray(constants[name]), name) for name in sorted(used & set(constants))
    ]
    graph = helper.make_graph(nodes, "tiny", inputs, [output], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    if description:
        helper.set_model_props(model, {"poem.description": json.dumps(description.to_json())})
    return model


@cache
def compiled(description=CLASSIFIER, target="host"):
    return poem_compile.compile(onnx_model(description), target)


@cache
def miscompiled():
    """The classifier with valid checksums, but with its constants all zero."""
    imported = import_onnx(onnx_model(CLASSIFIER))
    program = poem_compile.generate(imported)
    with pytest.raises(poem_compile.SelfTestError) as failure:
        poem_compile.package(replace(program, constants=bytes(len(program.constants))), imported)
    return failure.value.artifact
