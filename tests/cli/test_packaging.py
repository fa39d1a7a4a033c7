"""What each job loads, and the wheel outside the checkout."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from poem_models import NETWORKS
from tiny_models import CLASSIFIER, clouds, compiled, onnx_model

ROOT = Path(__file__).parents[2]
FOLDERS = ("models", "compile", "runtime", "cli")
PACKAGES = {part: ROOT / part / f"poem_{part}" for part in FOLDERS} | {"kernels": ROOT / "compile" / "poem_kernels"}


def libraries_loaded(folder, code):
    """What `code` imports in a new process, besides the standard library."""
    program = f"import sys\nbefore = set(sys.modules)\n{code}\nprint(*set(sys.modules) - before)"
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True, check=True)
    return {name.partition(".")[0] for name in done.stdout.splitlines()[-1].split()} - sys.stdlib_module_names


def test_the_compiler_knows_no_network():
    files = [file for part in ("compile", "kernels") for file in PACKAGES[part].rglob("*.py")]
    names = re.compile("|".join(name for name in NETWORKS if name != "implicit"), re.IGNORECASE)
    for file in files:
        tree = ast.parse(file.read_text())
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        code = [
            str(getattr(node, field, ""))
            for node in ast.walk(tree)
            for field in (("value",) if isinstance(node, ast.Constant) else ("id", "name", "attr"))
            if id(node) not in docstrings
        ]
        assert not names.search(" ".join(code)), file


def test_running_needs_only_numpy_and_compiling_onnx_needs_no_pytorch(tmp_path):
    compiled().save(tmp_path / "tiny.poem")
    np.save(tmp_path / "cloud.npy", clouds(1, 50)[0])
    onnx.save(onnx_model(CLASSIFIER), tmp_path / "tiny.onnx")
    assert libraries_loaded(tmp_path, "import poem_runtime") == {"poem_runtime"}
    commands = (
        "run tiny.poem cloud.npy",
        "verify tiny.poem",
        "bench tiny.poem --runs 1",
        "report tiny.poem",
        "targets",
    )
    code = "from poem_cli.main import build_parser, main\nbuild_parser(None)\n"
    code += "".join(f"assert main({command.split()}) == 0\n" for command in commands)
    assert {name for name in libraries_loaded(tmp_path, code) if not name.startswith(("poem_", "_"))} == {"numpy"}
    # TVM imports PyTorch wherever it can, so make it absent.
    code = "sys.modules['torch'] = None; import poem_compile; poem_compile.compile('tiny.onnx')"
    assert "poem_models" not in libraries_loaded(tmp_path, code)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder into which a freshly built wheel has been unpacked."""
    folder = tmp_path_factory.mktemp("wheel")
    for part in FOLDERS:
        shutil.copytree(
            ROOT / part, folder / "source" / part, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(folder)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=folder / "source", capture_output=True, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_file(installed):
    for package in PACKAGES.values():
        files = [file for file in package.rglob("*") if file.is_file() and "__pycache__" not in file.parts]
        assert [file for file in files if not (installed / file.relative_to(package.parent)).exists()] == []


def test_the_demo_runs_from_the_wheel(installed, tmp_path):
    check = f"import poem_cli.main as cli; assert cli.__file__.startswith({str(installed)!r}); exit(cli.main(['demo']))"
    environment = os.environ | {"PYTHONPATH": str(installed)}
    done = subprocess.run([sys.executable, "-c", check], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"accuracy ([\d.]+)%", done.stdout)[1]) > 80
    assert (tmp_path / "demo" / "shapes.poem").stat().st_size < 1e6
    assert "<svg" in (tmp_path / "demo" / "report.html").read_text()
