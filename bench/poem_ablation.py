"""What are POEM's two extra terms worth? Trains pointnet-lite under each update rule, with equal budgets.

    python bench/poem_ablation.py --data modelnet40_train.npz --out ablation

Writes table.md and weights.png. Scores are on the validation split, since they are used to choose a default. Runs
resume, so the script can be stopped and started again.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import poem_models
from poem_models import checkpoint
from poem_models.checkpoint import Checkpoint
from poem_models.recipe import EM, RECONSTRUCTION
from poem_runtime.files import replacing, write_atomically

VARIANTS: dict[str, dict[str, Any]] = {
    "plain STE": {"reconstruction": 0, "em": 0},
    "reconstruction loss": {"em": 0},
    "EM term": {"reconstruction": 0},
    "both (default)": {},
    "10 times the default": {"reconstruction": 10 * RECONSTRUCTION, "em": 10 * EM},
    "100 times the default": {"reconstruction": 100 * RECONSTRUCTION, "em": 100 * EM},
    "published constants": {"reconstruction": 1e-4, "em": 1e-3, "pull_in_gradient": True},
    "float": {"binary": False},
}
PLOTTED_LAYER = "encode.1.linear.weight"


def trained(variant: str, seed: int, args: argparse.Namespace) -> Checkpoint:
    path = args.out / f"{variant.split()[0].lower()}-{seed}.safetensors"
    budget = {"epochs": args.epochs, "points": args.points, "seed": seed}
    poem_models.train("pointnet-lite", args.data, path, resume=True, **budget, **VARIANTS[variant])
    return checkpoint.read(path)


def table(runs: dict[str, list[Checkpoint]]) -> str:
    lines = ["| Update | Mean validation accuracy (%) | Each seed |", "| --- | ---: | --- |"]
    for variant, seeds in runs.items():
        scores = [100 * run.training["history"][-1]["val_accuracy"] for run in seeds]
        lines.append(f"| {variant} | {statistics.mean(scores):.1f} | {', '.join(f'{s:.1f}' for s in scores)} |")
    return "\n".join(lines) + "\n"


def histograms(runs: dict[str, list[Checkpoint]]) -> Figure:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle("Latent weights of the 128 to 1024 layer after training (seed 0)")
    for axes, (variant, seeds) in zip(figure.subplots(2, 4).flat, runs.items(), strict=True):
        axes.hist(seeds[0].network.get_parameter(PLOTTED_LAYER).detach().flatten().numpy(), bins=120)
        axes.set(title=variant, yticks=[])
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--points", type=int, default=1024)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    runs = {variant: [trained(variant, seed, args) for seed in range(args.seeds)] for variant in VARIANTS}
    write_atomically(args.out / "table.md", table(runs).encode())
    with replacing(args.out / "weights.png") as temporary:
        histograms(runs).savefig(temporary, dpi=90)
    print(table(runs), end="")


if __name__ == "__main__":
    main()
