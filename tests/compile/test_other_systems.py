"""Cross-compiling, in a process from which everything that macOS or Windows lacks has been taken away."""

import subprocess
import sys

import onnx
import pytest

import poem_compile
from tiny_models import CLASSIFIER, onnx_model

PROGRAM = """
import os, sys

sys.modules["torch"] = None
import concurrent.futures.thread, ctypes, elftools.elf.elffile, numpy, onnx, onnx_ir, subprocess, sympy, tempfile, tvm

def refuse_linux_files(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise AssertionError(arguments[0])
    assert event != "ctypes.dlopen", arguments

sys.addaudithook(refuse_linux_files)
sys.platform = "darwin"
sys.modules |= dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"])
for name in "uname fork memfd_create sched_getaffinity getuid geteuid fchmod fchown chown sysconf O_TMPFILE".split():
    delattr(os, name)

from poem_cli.main import main

assert main("compile tiny.onnx -o tiny.poem".split()) == 1
assert main("targets".split()) == 0
sys.exit(main("compile tiny.onnx -o tiny.poem --target pi4 --standalone board".split()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it imitates another system")
def test_building_for_a_pi_makes_no_linux_only_call(tmp_path):
    onnx.save(onnx_model(CLASSIFIER), tmp_path / "tiny.onnx")
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "no target runs on this machine" in done.stderr
    assert (tmp_path / "board" / "poem-run").stat().st_size
    assert (tmp_path / "tiny.poem").read_bytes() == poem_compile.compile(tmp_path / "tiny.onnx", "pi4").to_bytes()
