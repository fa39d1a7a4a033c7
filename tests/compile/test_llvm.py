"""Code generation ends: soon by itself, and at once on Ctrl-C."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import poem_compile
import poem_runtime
from foreign_networks import clouds, parsed
from poem_compile.verify.twin import open_session

CHAINS = {
    "mish": "s = Softplus(h)  t = Tanh(s)  y = Mul(h, t)",
    "nested": "a = Softplus(h)  b = Log(a)  c = Softplus(b)  d = Sigmoid(c)  e = Exp(d)  f = Erf(e)  y = Log(f)",
    "squares": "s0 = Sigmoid(h) " + " ".join(f"s{n + 1} = Max(s{n}, s{n})" for n in range(40)) + " y = Neg(s40)",
}


@pytest.mark.parametrize("chain", CHAINS)
def test_a_long_formula_compiles_and_agrees_with_onnx_runtime(chain):
    """Without care, the time and memory that these take to compile double with each step."""
    weights = np.random.default_rng(0).normal(size=(3, 64))
    source, points = parsed(f"h = MatMul(x, w)  {CHAINS[chain]}", "float[B, N, 3] x", w=weights), clouds((2, 30, 3))
    found = poem_runtime.load(poem_compile.compile(source))(points)
    # Each of the two approximates these functions in its own way.
    np.testing.assert_allclose(found, open_session(source).run(None, {"x": points})[0], rtol=1e-5, atol=2e-6)


ENDLESS = """
import resource, sys
sys.modules["torch"] = None
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from poem_compile.cpu import backend, targets
from poem_kernels import formulas, llvm
from row_graphs import Sketch

formulas.MOST_TERMS = float("inf")  # which lets TVM write the formula out in full
net = Sketch()
x = net.points
for _ in range(30):
    x = net.apply("Log", x)
module = llvm._module
llvm._module = lambda *arguments: print("generating", flush=True) or module(*arguments)
try:
    backend.build(net.graph(x), targets.find("pi4").machines, "poem_test")
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_stops_code_generation():
    def default_interrupt():  # a shell starts its background jobs deaf to it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command, tests = [sys.executable, "-c", ENDLESS], Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=tests, stdout=subprocess.PIPE, text=True, preexec_fn=default_interrupt) as child:
        assert child.stdout.readline() == "generating\n"
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(0.3)
        child.send_signal(signal.SIGINT)
        assert (child.stdout.read(), child.wait()) == ("interrupted\n", 130)
