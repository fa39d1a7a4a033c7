"""Time a training step of each network, and with --profile list where it goes.

python bench/step_times.py --data modelnet40_train.npz --parts shapenetpart_train.npz
"""

import argparse
import statistics
import time
from itertools import islice, pairwise

from torch.profiler import profile

import poem_models
from poem_models.allocator import keep_freed_memory
from poem_models.data import load
from poem_models.recipe import Recipe
from poem_models.registry import NETWORKS
from poem_models.training.batches import Batches
from poem_models.training.machine import join
from poem_models.training.run import Run

POEMNET = NETWORKS["poemnet"].recipe | {"first_points": 1024}
STEPS = [
    ("poemnet", "classify", {}, Recipe(**POEMNET)),
    ("poemnet", "segment", {}, Recipe(**POEMNET, batch=32)),
    ("pointnet-lite", "classify", {}, Recipe(first_points=256)),
    ("pointnet", "classify", {}, Recipe(first_points=256)),
    ("pointnet-lite", "segment", {}, Recipe(first_points=128, batch=32, labelled_points=32)),
    ("pointnet2", "classify", {}, Recipe(first_points=128, batch=32)),
    ("dgcnn", "classify", {"hamming": True}, Recipe(first_points=96, batch=32)),
    ("tetrasphere", "classify", {}, Recipe(first_points=96, batch=32)),
    ("implicit", "classify", {}, Recipe(first_points=32, batch=32, prepare=False)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="shapes")
    parser.add_argument("--parts", default="shapes")
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    keep_freed_memory()
    splits = {
        task: load(path, "train", 1024, task) for task, path in (("classify", args.data), ("segment", args.parts))
    }
    print("| Network | Task | Clouds | Points | Step, ms |\n| --- | --- | ---: | ---: | ---: |")
    with join("cpu") as machine:
        for name, task, options, recipe in STEPS:
            described = splits[task].description
            net = poem_models.create(name, len(described.labels), task, categories=len(described.categories), **options)
            steps = Run(net, None, Batches(splits[task], net, recipe, machine.device), recipe, machine).epoch(0)
            ends = [time.perf_counter() for _ in islice(steps, 8)]
            seconds = statistics.median(end - start for start, end in pairwise(ends))
            print(f"| `{name}` | {task} | {recipe.batch} | {recipe.first_points} | {seconds * 1e3:.0f} |")
            if args.profile:
                with profile() as profiled:
                    next(steps)
                print(profiled.key_averages().table(sort_by="self_cpu_time_total", row_limit=12))


if __name__ == "__main__":
    main()
