"""A whole training run: data, starting weights, checkpoints and resuming."""

import os
import time
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from poem_models import checkpoint
from poem_models import data as data_sets
from poem_models.data import Split
from poem_models.networks.base import Network
from poem_models.recipe import FOR_SCANS, Recipe
from poem_models.registry import Entry, create, find
from poem_models.training import log, resuming, starting
from poem_models.training.batches import Batches
from poem_models.training.machine import join
from poem_models.training.run import Run
from poem_runtime import kinds
from poem_runtime.errors import PoemError
from poem_runtime.preparation.rotations import turn, upright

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
    is written after each epoch. The result is the last epoch's: no score has a say in it.
    """
    started = time.process_time()
    entry = find(network, task)
    _recipe(entry, settings)  # a bad setting should show before the data is read
    path = None if out is None else Path(out)
    earlier = resuming.earlier_run(path, resume, [data, start_from, teacher]) if path else None
    with join(device) as machine, torch.random.fork_rng(devices=[]):
        source = checkpoint.load(start_from) if start_from else None
        if source:
            settings = settings | {"transforms_from": 0.0}
        recipe, training, validation = _splits(data, task, entry, settings, reading or {}, source)
        torch.manual_seed(recipe.seed)
        net = _new_network(network, training, binary, options or {}, source)
        guide = starting.teacher_for(net, teacher).to(machine.device) if teacher else None
        identity = resuming.identity(net, recipe, training, guide)
        history: list[dict[str, float]] = []
        if earlier:
            resuming.require_same_run(path, earlier.training.get("settings", {}), identity)
            net, history = earlier.network, earlier.training["history"]
            if len(history) == recipe.epochs:
                return net
            started -= history[-1]["cpu_seconds"]
        elif source:
            starting.copy_weights(source, net, start_from)
        net.to(machine.device)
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
                    record = {"settings": identity, "history": history}
                    checkpoint.save(net, path, training=record, optimizer=state, replaces=kinds.UNFINISHED_RUN)
    net.zero_grad()
    return net.cpu().eval()


def _epoch(run: Run, epoch: int, held_out: Batches | None, bar: tqdm) -> dict[str, float]:
    recipe, total = run.recipe, 0.0
    for loss in run.epoch(epoch):
        total += loss
        bar.update()
    last = epoch + 1 == recipe.epochs
    if last:
        run.finish(held_out)
    points = recipe.points if last else recipe.points_at((epoch + 1 - 1 / run.steps) / recipe.epochs)
    scores = run.validate(held_out, points) if held_out else {}
    row = {"epoch": epoch + 1, "points": points, "loss": round(total / run.steps, 5)}
    row |= {f"val_{name}": round(value, 5) for name, value in scores.items()}
    bar.set_postfix({name: row[name] for name in ("epoch", "loss", "val_accuracy") if name in row})
    return row


def _recipe(entry: Entry, settings: dict[str, Any], scanned: bool = False) -> Recipe:
    if strangers := settings.keys() - {setting.name for setting in fields(Recipe)}:
        raise PoemError(f"training has no setting {min(strangers)!r}")
    return Recipe(**{**entry.recipe, **(FOR_SCANS if scanned else {}), **settings})


def _splits(
    data: PathLike, task: str, entry: Entry, settings: dict[str, Any], reading: dict[str, Any], source: Network | None
) -> tuple[Recipe, Split, Split | None]:
    """The recipe that suits the data, the training clouds, and those that are held out."""
    recipe = _recipe(entry, settings)
    names = ("train", "val") if recipe.validation else ("trainval",)
    training, *others = (data_sets.load(data, name, recipe.points, task, **reading) for name in names)
    recipe = _recipe(entry, settings, training.scanned)
    if others and 0 < recipe.held_out < len(others[0]):
        order = np.random.default_rng(0).permutation(len(others[0]))
        training = _joined(training, others[0].select(order[recipe.held_out :]))
        others = [others[0].select(order[: recipe.held_out])]

    steps = replace(training.description.preprocessing, frame=recipe.frame)
    if recipe.scans or recipe.sparse:
        steps = replace(steps, least_points=recipe.fewest_points)
    if source and source.description:  # its weights know the axis that they were trained with
        steps = replace(steps, up=source.description.preprocessing.up)

    def with_steps(split: Split) -> Split:
        up, points = split.description.preprocessing.up, split.points
        points = points if up == steps.up else turn(points, upright(up, steps.up), steps.channels)
        return replace(split, points=points, description=replace(split.description, preprocessing=steps))

    return recipe, with_steps(training), with_steps(others[0]) if others else None


def _joined(first: Split, second: Split) -> Split:
    arrays = (name for name, value in vars(first).items() if isinstance(value, np.ndarray))
    joined: dict[str, Any] = {name: np.concatenate([getattr(first, name), getattr(second, name)]) for name in arrays}
    return replace(first, **joined)


def _new_network(name: str, split: Split, binary: bool, options: dict[str, Any], source: Network | None) -> Network:
    """It takes the options of the network that it starts from, so that the weights fit."""
    described = split.description
    real_sizes = find(name, described.task).for_real_sizes
    inherited = source.spec.options if source and (source.spec.network, source.spec.binary) == (name, binary) else {}
    defaults = {key: value for key, value in inherited.items() if key not in real_sizes}
    if described.preprocessing.normalisation != "unit-sphere":
        defaults |= real_sizes
    sizes = {"channels": described.preprocessing.width, "categories": len(described.categories)}
    network = create(name, len(described.labels), described.task, binary, **sizes, **(defaults | options))
    network.description = replace(described, name=f"{name}-{described.name}")
    return network
