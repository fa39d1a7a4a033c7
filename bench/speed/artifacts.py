"""Our side: each network with trained weights if there are any, exported and compiled."""

from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch

import poem_compile
import poem_models
import poem_runtime
from poem_compile.cpu import backend
from poem_compile.cpu.passes import SHORTCUTS
from poem_models import pretrained
from poem_runtime.execution import cpu
from speed.cache import ROOT, cached
from speed.clouds import clouds
from speed.timing import Contender


@dataclass(frozen=True)
class Subject:
    network: str
    data: str = "modelnet40"
    points: int = 1024
    options: dict[str, Any] = field(default_factory=dict)

    def clouds(self, points: int | None = None, **choice: Any) -> np.ndarray:
        return clouds(self.data, points or self.points, **choice)


PARTS = {"classes": 50, "task": "segment", "categories": 16}
CLASSIFIERS = (
    "poemnet-tiny",
    "poemnet",
    "poemnet-large",
    "pointnet",
    "pointnet-lite",
    "pointnet2",
    "pointnet2-msg",
    "dgcnn",
    "tetrasphere",
    "implicit",
)
SEGMENTERS = ("poemnet", "pointnet", "pointnet2", "dgcnn", "tetrasphere", "implicit")
SUBJECTS = {
    **{name: Subject(name) for name in CLASSIFIERS},
    **{f"{name}-parts": Subject(name, "shapenetpart", 2048, PARTS) for name in SEGMENTERS},
}
CHECKPOINTS: dict[str, str] = {}  # from --weights


def weights_of(name: str) -> str:
    """A checkpoint, a pretrained name, or "untrained"."""
    shipped = f"{SUBJECTS[name].network}-{SUBJECTS[name].data}"
    return CHECKPOINTS.get(name, shipped if shipped in pretrained.cards() else "untrained")


def calibrated(network: torch.nn.Module, *inputs: torch.Tensor) -> torch.nn.Module:
    """Batch norms fitted to some clouds. With their initial statistics most bits would be constant, and cheap."""
    for layer in network.modules():
        if hasattr(layer, "momentum"):
            layer.momentum = 1.0
    with torch.no_grad():
        network.train()(*inputs)
    return network.eval()


def untrained(name: str, binary: bool = True) -> torch.nn.Module:
    subject = SUBJECTS[name]
    torch.manual_seed(0)
    network = poem_models.create(subject.network, binary=binary, **subject.options)
    batch = torch.from_numpy(subject.clouds(1024 if binary else 64)[::16])
    return calibrated(network, batch, *[torch.arange(len(batch))][: bool(subject.options)])


@cache
def source(name: str, weights: str | None = None) -> Path:
    """The ONNX file. `weights` may also be "untrained", or "float" for the untrained real-valued form."""
    weights = weights or weights_of(name)
    made = weights in ("untrained", "float")

    def write(path: Path) -> None:
        network = untrained(name, weights != "float") if made else poem_models.load(weights)
        onnx.save(poem_models.to_onnx(network), path)

    sources = [ROOT / "models", Path(__file__) if made else pretrained.locate(weights)]
    return cached(f"{name}-{weights if made else Path(weights).stem}.onnx", sources, write)


def of_module(name: str, network: torch.nn.Module) -> Path:
    """The ONNX file of an untrained real-valued network, whose time its weights do not change."""
    stem = "".join(filter(str.isalnum, name))
    return cached(
        f"{stem}.onnx", [ROOT / "models"], lambda path: onnx.save(poem_models.to_onnx(network), path), network
    )


@cache
def compiled(model: Path, target: str = "host", dense: bool = False) -> Path:
    """A `dense` artifact has none of the shortcuts that depend on the data."""

    def write(path: Path) -> None:
        with mock.patch.object(backend, "build", partial(backend.build, without=SHORTCUTS if dense else ())):
            poem_compile.compile(model, target).save(path)

    name = f"{model.stem.partition('-')[2]}-{target}{'-dense' * dense}.poem"
    return cached(name, [model, ROOT / "compile", ROOT / "runtime"], write, sorted(cpu.features()))


def ours(model: Path, inputs: np.ndarray, threads: int = 1, target: str = "host", dense: bool = False) -> Contender:
    loaded = poem_runtime.load(compiled(model, target, dense), threads)
    return Contender((lambda cloud: loaded(cloud, 0)) if loaded.manifest.takes_category else loaded, inputs)
