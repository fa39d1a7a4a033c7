"""Writing a graph out as it stands after each pass."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from poem_compile.ir.elementwise import Reals
from poem_compile.ir.graph import channels_of
from poem_compile.ir.printer import printed
from poem_compile.ir.reference import evaluate
from poem_runtime.files import write_atomically
from poem_runtime.kinds import beginning

POINTS = 100
HEADING = "# poem compile:"
KIND = beginning("a dump of the compiler", HEADING)


class Dump:
    """Writes NN-PASS.txt: the graph, under a line that says how far the pass moved its output on one random cloud."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._written = folder, 0
        self._output: Reals | None = None

    def __call__(self, step: str, graph: ir.Graph) -> None:
        cloud = np.random.RandomState(0).uniform(-0.6, 0.6, (POINTS, channels_of(graph.inputs[0]))).astype(np.float32)
        before, self._output = self._output, evaluate(graph, cloud)
        if before is None:
            effect = f"the largest output is {np.abs(self._output).max():.3g}"
        elif np.array_equal(before, self._output, equal_nan=True):
            effect = "the output is the same"
        else:
            effect = f"the output moved by at most {np.abs(self._output - before).max():.3g}"
        self.write(step, f"# On {POINTS} random points, {effect}.\n{printed(graph)}")

    def write(self, step: str, text: str) -> None:
        write_atomically(self._folder / f"{self._written:02}-{step}.txt", f"{HEADING} {step}\n{text}".encode(), KIND)
        self._written += 1
