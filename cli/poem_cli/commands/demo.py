"""Train a small network on generated shapes, then compile, verify, time and report it. Nothing is downloaded."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from poem_runtime.errors import PoemError, install_advice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR", help="for the results (default: demo)")


def run(args: argparse.Namespace) -> int:
    # A missing extra should show before the training, not after it.
    for module in ("torch", "onnxruntime", "jinja2"):
        if find_spec(module) is None:
            raise PoemError(f"the demo needs {module}; {install_advice('all')}")

    from poem_cli.demonstration import demonstrate

    return 0 if demonstrate(args.out) else 1
