"""A whole training run: data, starting weights, checkpoints and resuming."""

import os
import time
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from poem_models import checkpoint
from poem_models.networks.base import Network
from poem_models.recipe import Recipe
from poem_models.registry import Entry, create, find
from poem_models.training import log, resuming, starting
from poem_models.training.batches import Batches
from poem_models.training.blocks import BlockCourse, holds_scenes
from poem_models.training.course import CloudCourse
from poem_models.training.machine import join
from poem_models.training.run import Run
from poem_models.training.scenes import SceneCourse
from poem_runtime import kinds
from poem_runtime.errors import PoemError

PathLike = str | os.PathLike[str]
Course = CloudCourse | SceneCourse

_FOR_SCENES = {"classes", "ignore", "validate", "block"}


def train(
    network: str,
    data: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    task: str | None = None,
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

    `settings` are the fields of `Recipe`, `options` go to `create` and `reading` to `data.load`, or for scenes to
    `SceneCourse`. The checkpoint `out` is written after each epoch. The result is the last epoch's: no score has a
    say in it.
    """
    started = time.process_time()
    entry, options, reading = find(network, task), options or {}, reading or {}
    _recipe(entry, settings, {})  # a bad setting should show before the data is read
    paths = [data] if isinstance(data, str | os.PathLike) else list(data)
    in_blocks = not entry.scenes and holds_scenes(paths[0], task)
    if entry.scenes and "block" in reading:
        raise PoemError(f"{network} sees whole scans, so it takes no block size")
    if not (entry.scenes or in_blocks) and (len(paths) != 1 or reading.keys() & _FOR_SCENES):
        raise PoemError("only labelled scans take several folders, rules for classes, places to validate on, or blocks")
    path = None if out is None else Path(out)
    earlier = resuming.earlier_run(path, resume, [*paths, start_from, teacher]) if path else None
    with join(device) as machine, torch.random.fork_rng(devices=[]):
        source = checkpoint.load(start_from) if start_from else None
        if source:
            settings = settings | {"transforms_from": 0.0}
        recipe_with, leading = partial(_recipe, entry, settings), machine.rank == 0
        course: Course
        if entry.scenes:
            course = SceneCourse(paths, recipe_with, options, source, progress and leading, **reading)
        else:
            # It takes the options of the network that it starts from, so that the weights fit.
            alike = source and (source.spec.network, source.spec.binary) == (network, binary)
            inherited = source.spec.options if source and alike else {}
            if in_blocks:
                course = BlockCourse(entry, paths, recipe_with, inherited, source, progress and leading, **reading)
            else:
                course = CloudCourse(paths[0], task or entry.tasks[0], entry, recipe_with, inherited, source, reading)
        recipe = course.recipe
        torch.manual_seed(recipe.seed)
        net = _new_network(network, course, binary, options)
        guide = starting.teacher_for(net, teacher).to(machine.device) if teacher else None
        identity = resuming.identity(net, recipe, course.evidence, guide)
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
        run = course.run(net, guide, course.batches(net, machine.device, held_out=False), recipe, machine)
        run.restore_optimizer(earlier.optimizer if earlier else {})
        held_out = course.batches(net, machine.device, held_out=True) if leading else None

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
    bar.set_postfix({name: row[name] for name in ("epoch", "loss", "val_accuracy", "val_miou") if name in row})
    return row


def _recipe(entry: Entry, settings: dict[str, Any], for_data: dict[str, Any]) -> Recipe:
    if strangers := settings.keys() - {setting.name for setting in fields(Recipe)}:
        raise PoemError(f"training has no setting {min(strangers)!r}")
    return Recipe(**{**entry.recipe, **for_data, **settings})


def _new_network(name: str, course: Course, binary: bool, options: dict[str, Any]) -> Network:
    described = course.description
    sizes = {"channels": described.preprocessing.width, "categories": len(described.categories)}
    network = create(name, len(described.labels), described.task, binary, **sizes, **(course.options | options))
    network.description = replace(course.describe(network), name=f"{name}-{described.name}")
    return network
