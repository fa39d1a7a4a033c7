"""A whole training run: data, starting weights, checkpoints and resuming."""

import os
import time
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from poem_models import checkpoint
from poem_models import data as data_sets
from poem_models.data import Split
from poem_models.networks.base import Network
from poem_models.recipe import Recipe
from poem_models.registry import create, find
from poem_models.training import log
from poem_models.training.batches import Batches
from poem_models.training.machine import join
from poem_models.training.run import Run
from poem_runtime.errors import PoemError

PathLike = str | os.PathLike[str]


def train(
    network: str,
    data: PathLike,
    out: PathLike | None = None,
    *,
    task: str = "classify",
    binary: bool = True,
    options: dict[str, Any] | None = None,
    reading: dict[str, Any] | None = None,
    start_from: PathLike | None = None,
    teacher: PathLike | None = None,
    resume: bool = False,
    device: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Network:
    """Train a built-in network, and return it on the CPU in eval mode.

    `settings` are the fields of `Recipe`, `options` go to `create` and `reading` to `data.load`. The checkpoint `out`
    is replaced after each epoch. The result is the last epoch's: no score has a say in it.
    """
    started = time.process_time()
    recipe = Recipe(**settings)
    find(network, task)
    path = None if out is None else Path(out)
    earlier = _earlier_run(path, resume) if path else None
    with join(device) as machine, torch.random.fork_rng(devices=[]):
        source = checkpoint.load(start_from) if start_from and not earlier else None
        if start_from:
            recipe = replace(recipe, transforms_from=0.0)
        training, validation = _splits(data, task, recipe, reading or {})
        torch.manual_seed(recipe.seed)
        net = _new_network(network, training, binary, options or {})
        identity = {
            **asdict(recipe),
            **asdict(net.spec),
            "data": zlib.crc32(training.points.ravel().data, zlib.crc32(training.labels.ravel().data)),
            "teacher": teacher is not None,
        }
        history: list[dict[str, float]] = []
        if earlier:
            _require_same_run(path, earlier.training.get("settings", {}), identity)
            net, history = earlier.network, earlier.training["history"]
            if len(history) == recipe.epochs:
                return net
            started -= history[-1]["cpu_seconds"]
        elif source:
            _copy_weights(source, net, start_from)
        net.to(machine.device)
        guide = _teacher(teacher, net).to(machine.device) if teacher else None
        run = Run(net, guide, Batches(training, net, recipe, machine.device), recipe, machine)
        run.restore_optimizer(earlier.optimizer if earlier else {})
        leading = machine.rank == 0
        held_out = Batches(validation, net, recipe, machine.device) if validation and leading else None

        steps = {"total": recipe.epochs * run.steps, "initial": len(history) * run.steps}
        with tqdm(**steps, desc=network, unit="step", mininterval=1, disable=not (progress and leading)) as bar:
            for epoch in range(len(history), recipe.epochs):
                try:
                    row = _epoch(run, epoch, held_out, bar)
                except FloatingPointError:
                    kept = f"{path} holds epoch {epoch}" if path and epoch else "nothing was saved"
                    raise PoemError(
                        f"the loss or a weight is not finite in epoch {epoch + 1}; {kept}; try a lower learning rate"
                    ) from None
                history.append({**row, "cpu_seconds": round(time.process_time() - started, 1)})
                if path and leading:
                    state = run.optimizer_state() if len(history) < recipe.epochs else None
                    log.record(path, history)
                    checkpoint.save(net, path, training={"settings": identity, "history": history}, optimizer=state)
    net.zero_grad()
    return net.cpu().eval()


def _epoch(run: Run, epoch: int, held_out: Batches | None, bar: tqdm) -> dict[str, float]:
    recipe, total = run.recipe, 0.0
    for loss in run.epoch(epoch):
        total += loss
        bar.update()
    last = epoch + 1 == recipe.epochs
    if last:
        run.calibrate()
    points = recipe.points if last else recipe.points_at((epoch + 1 - 1 / run.steps) / recipe.epochs)
    scores = run.validate(held_out, points) if held_out else {}
    row = {"epoch": epoch + 1, "points": points, "loss": round(total / run.steps, 5)}
    row |= {f"val_{name}": round(value, 5) for name, value in scores.items()}
    bar.set_postfix({name: row[name] for name in ("epoch", "loss", "val_accuracy") if name in row})
    return row


def _earlier_run(path: Path, resume: bool) -> checkpoint.Checkpoint | None:
    """The run to resume, if any. Fails now, and not after an epoch, if `path` cannot or should not be replaced."""
    if path.is_dir():
        raise PoemError(f"{path}: a folder; name the checkpoint file to write")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise PoemError(f"cannot write {path}: {folder} is not a writable folder")
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        found = checkpoint.read(path)
    except PoemError as error:
        raise PoemError(f"{error}; training will not replace it") from error
    if found.optimizer and not resume:
        raise PoemError(f"{path} holds an unfinished run; continue it with --resume, or delete it")
    return found if resume else None


def _require_same_run(path: Path | None, earlier: dict[str, Any], now: dict[str, Any]) -> None:
    if not earlier:
        raise PoemError(f"cannot resume {path}: it records no training run; start from its weights with --from")
    for name, value in now.items():
        if earlier.get(name, value) != value:
            change = "other data" if name == "data" else f"{name.replace('_', ' ')} {earlier[name]}, not {value}"
            raise PoemError(f"cannot resume {path}: it was trained with {change}")


def _splits(data: PathLike, task: str, recipe: Recipe, reading: dict[str, Any]) -> tuple[Split, Split | None]:
    def read(name: str) -> Split:
        split = data_sets.load(data, name, recipe.points, task, **reading)
        steps = replace(split.description.preprocessing, frame=recipe.frame)
        return replace(split, description=replace(split.description, preprocessing=steps))

    return (read("train"), read("val")) if recipe.validation else (read("trainval"), None)


def _new_network(name: str, split: Split, binary: bool, options: dict[str, Any]) -> Network:
    described = split.description
    sizes = {"channels": described.preprocessing.width, "categories": len(described.categories)}
    network = create(name, len(described.labels), described.task, binary, **sizes, **options)
    network.description = replace(described, name=f"{name}-{described.name}")
    return network


def _labels(network: Network) -> tuple[str, ...] | None:
    return network.description.labels if network.description else None


def _copy_weights(source: Network, target: Network, name: PathLike | None) -> None:
    """Copy every tensor that fits, real or 1-bit. The last layer starts afresh unless the classes are the same."""
    if type(source) is not type(target):
        raise PoemError(
            f"{name} is a {source.spec.network} of another form, so {target.spec.network} cannot start from it"
        )
    wanted = target.state_dict()
    fitting = {
        key: tensor
        for key, tensor in source.state_dict().items()
        if key in wanted
        and tensor.shape == wanted[key].shape
        and (".logits." not in key or _labels(source) == _labels(target))
    }
    target.load_state_dict(fitting, strict=False)


def _teacher(model: PathLike, student: Network) -> Network:
    teacher = checkpoint.load(model)
    for what in ("task", "channels", "categories"):
        theirs, ours = getattr(teacher.spec, what), getattr(student.spec, what)
        if theirs != ours:
            raise PoemError(f"the teacher {model} has {what} {theirs}, but the data has {ours}")
    if _labels(teacher) != _labels(student):
        raise PoemError(f"the teacher {model} was trained on other classes than the data has")
    return teacher
