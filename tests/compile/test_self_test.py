import numpy as np
import onnx_ir as ir
from numpy.testing import assert_array_equal

from poem_compile.frontend import import_onnx
from poem_compile.ir import graph as rows
from poem_compile.verify.self_test import steady_cases
from tiny_models import CLASSIFIER, expected, onnx_model


def test_the_expected_output_is_numpy_s():
    case = next(steady_cases(import_onnx(onnx_model(CLASSIFIER)).graph, 3, 150))
    assert len(case.distinct_points) >= 24
    assert_array_equal(case.expected[0], expected(case.distinct_points)[0])


def test_a_cloud_with_a_value_on_a_threshold_is_passed_over():
    def first_case(threshold):
        points, shape = rows.table("points", (rows.POINTS,), 3), ((rows.POINTS,), 3)
        shifted = rows.make("Sub", [points, rows.constant(threshold)], *shape, "shift")
        signs = rows.make("Sign", shifted.outputs, *shape, "sign", zero=1)
        return next(steady_cases(ir.Graph([points], signs.outputs, nodes=[shifted, signs]), 3, 150))

    usual = first_case(5).distinct_points
    close = np.nextafter(usual[17, 1], np.float32(1))
    assert np.abs(first_case(close).distinct_points - close).min() > 1e-6


def test_a_close_decision_that_no_point_can_shake_is_seen_too():
    """Signs feed a real product, so the sum 0.1 + 0.2 - 0.3 is the same for nearby clouds. Its sign is rounding."""
    points, many, one = rows.table("points", (rows.POINTS,), 3), ((rows.POINTS,), 3), ((rows.POINTS,), 1)
    signs = rows.make("Sign", [points], *many, "first", zero=1)
    total = rows.make("Dense", signs.outputs, *one, "sum", weights=np.float32([[0.1], [0.2], [0.3]]))
    decided = rows.make("Sign", total.outputs, *one, "second", zero=1)
    graph = ir.Graph([points], decided.outputs, nodes=[signs, total, decided])
    assert len(next(steady_cases(graph, 3, 150)).distinct_points) < 24
