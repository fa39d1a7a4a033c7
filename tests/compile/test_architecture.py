"""The graphs on the architecture page are what the compiler prints. Run this file to bring them up to date."""

import re
import tempfile
from pathlib import Path

import numpy as np

from foreign_networks import parsed
from poem_compile.cpu import backend, targets
from poem_compile.frontend import import_onnx

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def dumped(page):
    """What each step of compiling the page's network prints, without its heading."""
    random = np.random.default_rng(0)
    constants = {"zero": 0.0, "one": 1.0, "minus_one": -1.0, "points_axis": [1], "w1": random.normal(size=(3, 64))}
    constants |= {"w2": random.choice([-1.0, 1.0], (64, 128)), "w3": random.choice([-1.0, 1.0], (128, 10))}
    constants |= {"bias": random.normal(size=64), "gain": random.normal(size=128), "shift": random.normal(size=128)}
    graph = import_onnx(parsed(dict(BLOCK.findall(page))["onnx"], "float[B, N, 3] x", **constants)).graph
    with tempfile.TemporaryDirectory() as folder:
        backend.build(graph, targets.find("pi4").machines, "poem_page", dump=Path(folder))
        return {file.stem[3:]: re.sub(r"(?m)^#.*\n", "", file.read_text()) for file in Path(folder).iterdir()}


def test_the_page_shows_what_the_compiler_prints_and_names_every_pass():
    page = PAGE.read_text()
    steps, shown = dumped(page), {step: text for step, text in BLOCK.findall(page) if step != "onnx"}
    assert len(shown) >= 5
    assert shown == {step: steps[step] for step in shown}
    assert [step for step in steps if step not in shown and f"`{step}`" not in page] == []


if __name__ == "__main__":  # PYTHONPATH=tests python tests/compile/test_architecture.py
    page = PAGE.read_text()
    steps = dumped(page)
    PAGE.write_text(BLOCK.sub(lambda block: f"```{block[1]}\n{steps.get(block[1], block[2])}```", page))
