"""Imports go one way: among packages, among their parts and among files, lazy ones included."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = {
    ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for package in ROOT.glob("*/poem_*/")
    if (package / "__init__.py").exists()
    for file in package.rglob("*.py")
}


def imported_by(source):
    """The modules that some source names, wherever it does. `from a import b` names a.b if that is a module."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in names}
    return found


IMPORTS = {module: imported_by(file.read_text()) for module, file in FILES.items()}


def cycle_in(imports):
    """A cycle among the parts of any one package, or among the packages. An `__init__.py` is a part like any other."""
    needs = defaultdict(set)
    for module, names in imports.items():
        for name in names & imports.keys() - {module}:
            ours, theirs = ([*path.split("."), "__init__"] for path in (module, name))
            depth = next(depth for depth, pair in enumerate(zip(ours, theirs, strict=False), 1) if pair[0] != pair[1])
            needs[".".join(ours[:depth])].add(".".join(theirs[:depth]))
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return None


def test_there_is_no_cycle():
    assert len(IMPORTS) > 100
    assert cycle_in(IMPORTS) is None


def test_a_cycle_between_packages_is_found_where_their_files_have_none():
    imports = {"p.a.one": {"p.b.one"}, "p.b.one": set(), "p.b.two": {"p.a.two"}, "p.a.two": set()}
    assert set(cycle_in(imports)) == {"p.a", "p.b"}
    assert cycle_in(imports | {"p.b.two": set()}) is None


HEAVY = ("torch", "tvm", "tvm_ffi", "onnx", "onnx_ir", "onnxruntime")


@pytest.mark.parametrize(
    ("part", "forbidden", "allowed_in"),
    [
        ("poem_runtime", ("poem_models", "poem_compile", "poem_kernels", "poem_cli", *HEAVY), []),
        ("poem_kernels", ("poem_models", "poem_compile", "poem_cli", "torch", "onnx", "onnx_ir"), []),
        ("poem_models", ("poem_compile", "poem_cli"), []),
        ("poem_compile", ("poem_models", "poem_cli", "torch"), ["poem_compile.driver"]),
        ("poem_compile.ir", ("poem_kernels", "poem_compile.cpu", "tvm"), []),
        ("poem_compile.passes", ("poem_kernels", "poem_compile.cpu", "tvm"), []),
        ("poem_compile.frontend", ("poem_kernels", "poem_compile.cpu", "tvm"), []),
    ],
)
def test_a_part_does_not_import(part, forbidden, allowed_in):
    def within(name, *packages):
        return any(name == package or name.startswith(f"{package}.") for package in packages)

    modules = [module for module in IMPORTS if within(module, part)]
    assert modules
    assert [module for module in modules if any(within(name, *forbidden) for name in IMPORTS[module])] == allowed_in


def test_the_passes_run_without_tvm():
    program = """
import sys
sys.modules["tvm"] = None
from poem_compile.passes import optimise
from row_graphs import Sketch
net = Sketch()
print([layer.packed for layer in optimise(net.graph(net.pool(net.unit(net.real(net.points, 8), 4))), {})])
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "tests", text=True) == "[False, True]\n"
