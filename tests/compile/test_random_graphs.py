"""A graph is either imported to ONNX Runtime's answer, at every size that it then accepts, or refused."""

import os
import random
from collections import Counter

import numpy as np
import onnx
import pytest

import poem_compile
import poem_runtime
from imported_graphs import run_imported
from poem_compile.frontend import import_onnx
from poem_compile.verify.twin import open_session
from poem_runtime.errors import PoemError
from random_graphs import STEPS, Chain, Steps, eighths

GRAPHS = int(os.environ.get("POEM_RANDOM_GRAPHS", 12))  # for each opset
TRIES = 14  # steps for each graph, of which ONNX Runtime and the importer take about half
# Each input's declared shape, and the shapes that it is run at. A rank of 2 stands for a chain of constants.
INPUTS = [
    (["B", "N", 4], [(2, 12, 4), (1, 5, 4)]),
    (["B", 4, "N"], [(2, 4, 12), (3, 4, 7)]),
    ([1, 4, 12], [(1, 4, 12)]),
    ([2, 4, 12], [(2, 4, 12)]),
    (["N", 4], [(3, 4)]),
]


def in_runtime(chain, shapes):
    """The output and the chain's last tensor for each shape, or None if the graph is invalid or leaves the numbers."""
    try:
        session = open_session(chain.model(), optimised=False)
        results = [session.run(None, {"x": eighths(1, shape)}) for shape in shapes]
    except Exception:  # ONNX Runtime's errors have no base class of their own
        return None
    return results if all(0 < output.size < 5000 and np.abs(output).max() < 1e4 for output, _ in results) else None


def assert_agrees(run, chain, shapes, results):
    for shape, (expected, _) in zip(shapes, results, strict=True):
        found, context = run(eighths(1, shape)), f"{shape}\n{onnx.printer.to_text(chain.model())}"
        assert found.shape == expected.shape, context
        np.testing.assert_allclose(
            found, expected, rtol=1e-4, atol=2e-5 * max(1, np.abs(expected).max()), err_msg=context
        )


def grown(opset, seed, tally):
    """The longest chain that was imported. Every step on the way is compared."""
    chance = random.Random(f"{opset} {seed}")
    declared, shapes = chance.choice(INPUTS)
    chain = Chain(opset, declared, "x", eighths(1, shapes[0]))
    if len(declared) == 2:
        chain.value = eighths(seed, (1, 4, 6))
        chain.name = chain.constant(chain.value)
    for step in chance.choices(STEPS, k=TRIES):
        longer = chain.copy()
        try:
            longer.name = getattr(Steps(longer, chance), step)()
        except (ValueError, IndexError, TypeError, OverflowError, ZeroDivisionError, onnx.defs.SchemaError):
            continue
        if (results := in_runtime(longer, shapes)) is None:
            continue
        model = longer.model()
        try:
            imported = import_onnx(model, model.graph.output[0].name)
        except PoemError as error:
            assert "malformed" not in str(error), onnx.printer.to_text(model)
            tally["refused"] += 1
            continue
        assert_agrees(lambda points, imported=imported: run_imported(imported, points), longer, shapes, results)
        tally["agreed"] += 1
        chain, longer.value = longer, results[0][1]
    return chain, shapes


@pytest.mark.parametrize("opset", range(9, 22))
def test_random_graphs_agree_or_are_refused(opset):
    tally = Counter()
    for seed in range(GRAPHS):
        grown(opset, seed, tally)
    assert tally["agreed"] > max(2 * GRAPHS, tally["refused"])


@pytest.mark.parametrize("opset", [11, 16, 21])
def test_random_graphs_compile(opset):
    chain, shapes = max((grown(opset, seed, Counter()) for seed in range(4)), key=lambda pair: len(pair[0].nodes))
    model = chain.model()
    del model.graph.output[1:]
    assert_agrees(poem_runtime.load(poem_compile.compile(model)), chain, shapes, in_runtime(chain, shapes))
