"""The optimisation itself: epochs, validation and the final batch-norm statistics."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from poem_models.networks.base import Network
from poem_models.networks.pointnet import PartPointNet, TNet
from poem_models.recipe import Recipe
from poem_models.training.batches import Batch, Batches
from poem_models.training.machine import Machine
from poem_models.update import PoemUpdate
from poem_runtime import metrics
from poem_runtime.errors import PoemError


class Objective(nn.Module):
    """The loss of a batch, as a module so that DistributedDataParallel sees all of it."""

    def __init__(self, network: Network, recipe: Recipe) -> None:
        super().__init__()
        self.network, self.recipe = network, recipe

    def forward(self, batch: Batch, taught: Tensor | None) -> Tensor:
        logits = batch.logits(self.network)
        rows = logits.flatten(0, -2)
        loss = F.cross_entropy(rows, batch.target_for(logits).flatten(), label_smoothing=self.recipe.label_smoothing)
        if taught is not None:
            soft_target = taught[:, : logits.shape[1]].flatten(0, -2).softmax(-1)
            loss = loss.lerp(F.cross_entropy(rows, soft_target), self.recipe.distillation)
        for module in self.network.modules():
            if (penalty := getattr(module, "penalty", None)) is not None:
                loss = loss + penalty
                module.penalty = None  # type: ignore[assignment]
        return loss


class Run:
    """An epoch depends only on the weights, the optimiser's state and its number, which makes resuming exact."""

    def __init__(
        self, network: Network, teacher: Network | None, batches: Batches, recipe: Recipe, machine: Machine
    ) -> None:
        self.network, self.teacher, self.batches, self.recipe, self.machine = network, teacher, batches, recipe, machine
        self.clouds = min(recipe.epoch_clouds or len(batches), len(batches))
        self.batch = min(recipe.batch, self.clouds)
        if self.batch < 2 * machine.processes:
            raise PoemError(f"batch norm needs 2 clouds in each process, but a step has {self.batch} in all")
        self.steps = self.clouds // self.batch
        self.objective = machine.replicate(Objective(network, recipe))
        self.optimizer = torch.optim.Adam(network.parameters(), fused=True)
        self.scaler = torch.amp.GradScaler(enabled=machine.precision == torch.float16)
        self.pulls = PoemUpdate(network, recipe.reconstruction, recipe.em)
        self.update = PoemUpdate(network, 0, 0) if recipe.pull_in_gradient else self.pulls

    def epoch(self, number: int) -> Iterator[float]:
        """Train through an epoch, counted from 0, and yield each step's loss."""
        recipe, machine = self.recipe, self.machine
        order = np.random.default_rng([recipe.seed, number]).permutation(len(self.batches))
        rng = np.random.default_rng([recipe.seed, number, 1 + machine.rank])
        torch.manual_seed(int(rng.integers(2**32)))
        self.network.train()
        self._label(recipe.labelled_points)
        self.update.steps = number * self.steps
        for step in range(self.steps):
            progress = (number + step / self.steps) / recipe.epochs
            self._rest_transforms(progress < recipe.transforms_from)
            self.optimizer.param_groups[0]["lr"] = recipe.rate_at(progress)
            clouds = order[step * self.batch : (step + 1) * self.batch][machine.rank :: machine.processes]
            loss = self._step(self.batches.draw(clouds, recipe.points_at(progress), rng, augment=True))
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

    def _rest_transforms(self, resting: bool) -> None:
        for module in self.network.modules():
            if isinstance(module, TNet):
                module.resting = resting

    def _label(self, points: int) -> None:
        if isinstance(self.network, PartPointNet):
            self.network.labelled = points

    def _norms(self) -> list[nn.Module]:
        return [module for module in self.network.modules() if hasattr(module, "running_mean")]

    def _use_training_kernels(self, *, fixed_statistics: bool) -> None:
        self.network.train()
        self._label(0)
        for module in self.network.modules():
            if isinstance(module, nn.Dropout) or (fixed_statistics and hasattr(module, "running_mean")):
                module.eval()

    @torch.no_grad()
    def calibrate(self) -> None:
        """Average the batch-norm statistics over clouds as they will be deployed: whole and not augmented."""
        self._rest_transforms(False)
        self._use_training_kernels(fixed_statistics=False)
        rng = np.random.default_rng([self.recipe.seed, self.recipe.epochs])
        order = rng.permutation(len(self.batches))[: self.recipe.calibration]
        for seen in range(len(order) // self.batch):
            for norm in self._norms():
                norm.momentum = 1 / (seen + 1)  # type: ignore[assignment]
            clouds = order[seen * self.batch : (seen + 1) * self.batch]
            self.batches.draw(clouds, self.recipe.points, rng, augment=False).logits(self.network)
        for norm in self._norms():
            norm.momentum = 0.1  # type: ignore[assignment]

    @torch.no_grad()
    def validate(self, batches: Batches, points: int) -> dict[str, float]:
        self._use_training_kernels(fixed_statistics=True)
        rng, split = np.random.default_rng(0), batches.split
        predicted, truth = [], []
        for clouds in np.array_split(np.arange(len(split)), math.ceil(len(split) / self.batch)):
            batch = batches.draw(clouds, points, rng, augment=False)
            logits = batch.logits(self.network).cpu()
            predicted.append(metrics.choose_parts(logits.numpy(), split.labels[clouds], split.description.part_offsets))
            truth.append(batch.target_for(logits).cpu().numpy())
        parts = None if split.parts is None else np.concatenate(truth)
        return metrics.score(np.concatenate(predicted), split.labels, parts, split.description)

    def optimizer_state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value
            for name, parameter in self.network.named_parameters()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }

    def restore_optimizer(self, tensors: dict[str, Tensor]) -> None:
        parameters = dict(self.network.named_parameters())
        for path, value in tensors.items():
            name, key = path.split("/")
            self.optimizer.state[parameters[name]][key] = value.to(self.machine.device)
