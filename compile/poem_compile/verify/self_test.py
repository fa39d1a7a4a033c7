"""Choosing the cloud and the expected output that an artifact carries.

The answer comes from the reference interpreter. A value within rounding of a threshold, or a near tie between
neighbours, could make correct kernels differ from it. So a cloud is used only if the answer holds when the points and
the real products are shaken by well over float32 rounding.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from poem_compile.ir.elementwise import Reals
from poem_compile.ir.reference import evaluate
from poem_runtime.format.manifest import SelfTest

ORACLE = "NumPy, on the graph before any pass"
POINTS = 250  # more than one tile, and a partial one
STORED_ROWS = 48
# Distinct points in each attempt; they repeat to fill the cloud. Fewer points make fewer close decisions.
ATTEMPTS = (48, 48, 24, 24, 12, 12, 6, 3, 1)
TRIALS = 3  # cases that the compiled code must fail before the fault is taken to be its own
SHAKE = 2e-6  # about 30 units in the last place of a coordinate
PRODUCT_ERROR = 4e-7  # several times the usual rounding of a float32 sum
TOLERANCE = 2e-3  # of the largest output


@dataclass(frozen=True)
class Case:
    distinct_points: Reals
    expected: Reals  # the first rows of the output
    record: SelfTest


def steady_cases(graph: ir.Graph, channels: int, points: int) -> Iterator[Case]:
    """At least one case, the most varied first."""
    for seed, distinct in enumerate(ATTEMPTS):
        random = np.random.RandomState(seed)
        cloud = random.uniform(-0.6, 0.6, (min(distinct, points), channels)).astype(np.float32)
        expected = _answer(graph, cloud, points)
        tolerance = TOLERANCE * float(np.abs(expected[np.isfinite(expected)]).max(initial=1e-6))
        shakes = (SHAKE * random.choice((-1, 1), cloud.shape)).astype(np.float32)
        shaken = (_answer(graph, cloud + way * shakes, points, way * PRODUCT_ERROR) for way in (1, -1))
        if distinct == ATTEMPTS[-1] or all(np.allclose(one, expected, 0, tolerance / 4, True) for one in shaken):
            yield Case(cloud, expected, SelfTest(points, ORACLE, tolerance))


def _answer(graph: ir.Graph, distinct_points: Reals, points: int, error: float = 0) -> Reals:
    return evaluate(graph, np.resize(distinct_points, (points, distinct_points.shape[1])), error=error)[:STORED_ROWS]
