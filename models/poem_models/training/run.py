"""The optimisation itself: epochs, validation and the final batch-norm statistics."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from poem_models.networks.base import Network
from poem_models.recipe import Recipe
from poem_models.training.averaging import Average
from poem_models.training.batches import Batch, Batches
from poem_models.training.confidence import calibration_for
from poem_models.training.machine import Machine
from poem_models.update import PoemUpdate
from poem_runtime import metrics
from poem_runtime.errors import PoemError

_AVERAGE = "average"
# Fewer clouds give too rough a quantile, so a small validation split is seen several times.
_CONFIDENCE_CLOUDS = 2000


class Objective(nn.Module):
    """The loss of a batch, as a module so that DistributedDataParallel sees all of it."""

    def __init__(self, network: Network, recipe: Recipe) -> None:
        super().__init__()
        self.network, self.recipe = network, recipe

    def forward(self, batch: Batch, taught: Tensor | None) -> Tensor:
        logits = batch.logits(self.network)
        rows = logits.flatten(0, -2)
        target = batch.target_for(logits).flatten() if batch.shares is None else batch.shares
        loss = F.cross_entropy(rows, target, label_smoothing=self.recipe.label_smoothing)
        if taught is not None:
            soft_target = taught[:, : logits.shape[1]].flatten(0, -2).softmax(-1)
            loss = loss.lerp(F.cross_entropy(rows, soft_target), self.recipe.distillation)
        return sum(self.network.take_penalties(), loss)


class Run:
    """An epoch depends only on the weights, the optimiser's state and its number, which makes resuming exact."""

    def __init__(
        self, network: Network, teacher: Network | None, batches: Batches, recipe: Recipe, machine: Machine
    ) -> None:
        self.network, self.teacher, self.batches, self.recipe, self.machine = network, teacher, batches, recipe, machine
        if teacher:
            use_training_kernels(teacher, fixed_statistics=True)
        self.clouds = min(recipe.epoch_clouds or len(batches), len(batches))
        self.batch = min(recipe.batch, self.clouds)
        if self.batch < 2 * machine.processes:
            raise PoemError(f"batch norm needs 2 clouds in each process, but a step has {self.batch} in all")
        self.steps = self.clouds // self.batch
        self.objective = machine.replicate(Objective(network, recipe))
        groups = [
            {"params": [p for p in network.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
            for decays, decay in ((True, recipe.weight_decay), (False, 0))
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)
        self.average = Average(network, math.ceil((1 - recipe.average) * recipe.epochs * self.steps))
        self.scaler = torch.amp.GradScaler(enabled=machine.precision == torch.float16)
        self.pulls = PoemUpdate(network, recipe.reconstruction, recipe.em)
        self.update = PoemUpdate(network, 0, 0) if recipe.pull_in_gradient else self.pulls

    def epoch(self, number: int) -> Iterator[float]:
        """Train through an epoch, counted from 0, and yield each step's loss."""
        recipe, machine = self.recipe, self.machine
        order = self.batches.order(np.random.default_rng([recipe.seed, number]))
        rng = np.random.default_rng([recipe.seed, number, 1 + machine.rank])
        torch.manual_seed(int(rng.integers(2**32)))
        self.network.train()
        self.network.labelled = recipe.labelled_points
        self.update.steps = number * self.steps
        for step in range(self.steps):
            progress = (number + step / self.steps) / recipe.epochs
            self.network.rest_alignments(progress < recipe.transforms_from)
            for group in self.optimizer.param_groups:
                group["lr"] = recipe.rate_at(progress)
            clouds = order[step * self.batch : (step + 1) * self.batch][machine.rank :: machine.processes]
            loss = self._step(self.batches.draw(clouds, recipe.points_at(progress), rng, augment=True, views=True))
            self.average.note(number * self.steps + step)
            # A sign turns NaN into -1, so broken weights can hide behind a finite loss.
            if not math.isfinite(loss) or (step == self.steps - 1 and not self._weights_are_finite()):
                raise FloatingPointError
            yield loss

    def _step(self, batch: Batch) -> float:
        with self.machine.autocast():
            with torch.no_grad():
                taught = self.teacher(batch.points, batch.category) if self.teacher else None
            loss = self.objective(batch, taught)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        if self.recipe.pull_in_gradient:
            self.pulls.add_to_gradients()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.update.step(self.optimizer)
        return self.machine.mean(loss)

    def _weights_are_finite(self) -> bool:
        return math.isfinite(
            self.machine.mean(torch.stack([t.sum() for t in self.network.state_dict().values()]).sum())
        )

    @torch.no_grad()
    def finish(self, held_out: Batches | None) -> None:
        """Take the averaged weights, and fit to them the batch-norm statistics and then a classifier's confidence."""
        self.average.adopt()
        self.network.rest_alignments(False)
        self._estimate_statistics()
        description = self.network.description
        if held_out and description and held_out.split.parts is None:
            # CAD models stand in for scans only as the scanner would see them.
            views = not held_out.split.scanned and bool(self.recipe.scans or self.recipe.sparse)
            turns = min(4, math.ceil(_CONFIDENCE_CLOUDS / len(held_out)))
            answers = [
                pair for seed in range(turns) for pair in self._answers(held_out, self.recipe.points, views, seed)
            ]
            calibration = calibration_for(*(torch.cat(column) for column in zip(*answers, strict=True)))
            self.network.description = replace(description, calibration=calibration)

    def _estimate_statistics(self) -> None:
        """Over clouds as they will be deployed: with all their points, and not distorted."""
        use_training_kernels(self.network, fixed_statistics=False)
        norms = [module for module in self.network.modules() if hasattr(module, "running_mean")]
        usual = [norm.momentum for norm in norms]
        rng = np.random.default_rng([self.recipe.seed, self.recipe.epochs])
        order = self.batches.order(rng)[: self.recipe.calibration]
        for seen in range(len(order) // self.batch):
            for norm in norms:
                norm.momentum = 1 / (seen + 1)  # type: ignore[assignment]
            clouds = order[seen * self.batch : (seen + 1) * self.batch]
            self.batches.draw(clouds, self.recipe.points, rng, augment=False, views=True).logits(self.network)
        for norm, momentum in zip(norms, usual, strict=True):
            norm.momentum = momentum

    def _answers(self, batches: Batches, points: int, views: bool, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The logits and the targets of each batch of a split, in order."""
        use_training_kernels(self.network, fixed_statistics=True)
        rng = np.random.default_rng(seed)
        for clouds in np.array_split(np.arange(len(batches)), math.ceil(len(batches) / self.batch)):
            batch = batches.draw(clouds, points, rng, augment=False, views=views)
            logits = batch.logits(self.network).cpu()
            yield logits, batch.target_for(logits).cpu()

    @torch.no_grad()
    def validate(self, batches: Batches, points: int) -> dict[str, float]:
        split, predicted, truth, done, loss = batches.split, [], [], 0, 0.0
        for logits, target in self._answers(batches, points, False, 0):
            categories, done = split.labels[done : done + len(logits)], done + len(logits)
            predicted.append(metrics.choose_parts(logits.numpy(), categories, split.description.part_offsets))
            truth.append(target.numpy())
            loss += F.cross_entropy(logits.flatten(0, -2), target.flatten()).item() * len(logits) / len(split)
        parts = None if split.parts is None else np.concatenate(truth)
        return {**metrics.score(np.concatenate(predicted), split.labels, parts, split.description), "loss": loss}

    def optimizer_state(self) -> dict[str, Tensor]:
        return {f"{name}/{_AVERAGE}": mean for name, mean in self.average.means.items()} | {
            f"{name}/{key}": value
            for name, parameter in self.network.named_parameters()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }

    def restore_optimizer(self, tensors: dict[str, Tensor]) -> None:
        parameters = dict(self.network.named_parameters())
        for path, value in tensors.items():
            name, key = path.split("/")
            if key == _AVERAGE:
                self.average.means[name] = value.to(self.machine.device)
            else:
                self.optimizer.state[parameters[name]][key] = value.to(self.machine.device)


def use_training_kernels(network: Network, *, fixed_statistics: bool) -> None:
    network.train()
    network.labelled = 0
    for module in network.modules():
        if isinstance(module, nn.Dropout) or (fixed_statistics and hasattr(module, "running_mean")):
            module.eval()
