"""Run what the importer makes of a model in NumPy, and compare it with ONNX Runtime."""

import numpy as np

from foreign_networks import in_onnx_runtime
from poem_compile.frontend import import_onnx
from poem_compile.ir import graph as rows
from poem_compile.ir.checker import check
from poem_compile.ir.reference import evaluate


def run_imported(imported, points, categories=None):
    check(imported.graph)
    batch, batched = imported.input_layout.to_rows(points, rows.channels_of(imported.graph.inputs[0]))
    pairs = zip(batch, np.zeros(len(batch)) if categories is None else categories, strict=True)
    return imported.output_layout.from_rows(np.stack([evaluate(imported.graph, *pair) for pair in pairs]), batched)


def assert_matches(model, points, tolerance=2e-5):
    imported = import_onnx(model)
    expected = in_onnx_runtime(model, points)
    found = run_imported(imported, points)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
    return imported


def operators(imported):
    return [node.op_type for node in imported.graph]
