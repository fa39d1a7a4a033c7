"""How a classifier's accuracy through `predict` stands up to strays, shuffling and few points.

    python bench/robustness.py pointnet-modelnet40 ... --data modelnet40_test.npz [--clouds N]

Each row spoils the same clouds in one way, with a fixed seed. A stray lies in a random direction from the cloud's mean.
"""

import argparse
from collections.abc import Callable

import numpy as np

from poem_cli.runnable import open_artifact
from poem_models.evaluation import Runnable, scans_for
from poem_runtime import load
from speed.clouds import resized

DENSE_POINTS = 20_000
Spoil = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def strays(fewest: int, most: int, nearest: float, farthest: float) -> Spoil:
    """Distances in radii are spread evenly over the powers of ten."""

    def spoil(cloud: np.ndarray, random: np.random.Generator) -> np.ndarray:
        count, centre = random.integers(fewest, most + 1), cloud.mean(0)
        directions = random.normal(size=(count, 3))
        directions *= np.linalg.norm(cloud - centre, axis=1).max() / np.linalg.norm(directions, axis=1, keepdims=True)
        return np.vstack([cloud, centre + directions * nearest * (farthest / nearest) ** random.random((count, 1))])

    return spoil


def thinned(count: int) -> Spoil:
    return lambda cloud, random: random.permutation(cloud)[:count]


SPOILS: dict[str, Spoil] = {
    "clean": lambda cloud, random: cloud,
    "shuffled": lambda cloud, random: random.permutation(cloud),
    "1 stray at 3 radii": strays(1, 1, 3, 3),
    "5 strays at 1.5 radii": strays(5, 5, 1.5, 1.5),
    "1 to 5 strays at 1.5 to 100 radii": strays(1, 5, 1.5, 100),
    "256 points": thinned(256),
    "128 points": thinned(128),
    "64 points": thinned(64),
    "16 points": thinned(16),
}
DENSE_SPOILS: dict[str, Spoil] = {
    f"{DENSE_POINTS:,} points, clean": SPOILS["clean"],
    f"{DENSE_POINTS:,} points, 0.5% strays": strays(DENSE_POINTS // 200, DENSE_POINTS // 200, 1.5, 100),
}


def measure(name: str, data: str, count: int | None) -> None:
    model = load(open_artifact(name))
    scans = scans_for(Runnable.of_model(model), data)
    scans = scans.select(np.unique(np.linspace(0, len(scans) - 1, count or len(scans)).astype(int)))
    answers: dict[str, list[tuple[int | None, bool]]] = {title: [] for title in (*SPOILS, *DENSE_SPOILS)}
    unprepared = []
    for number, recorded in enumerate(scans):
        cloud = recorded.read()[0].points
        for points, spoils in ((cloud, SPOILS), (resized(cloud, DENSE_POINTS), DENSE_SPOILS)):
            for title, spoil in spoils.items():
                found = model.predict(spoil(points, np.random.default_rng(number)), up=scans.up)
                answers[title].append((found.index, found.unknown))
        centred = cloud - cloud.mean(0)
        unprepared.append(model(centred / np.linalg.norm(centred, axis=1).max()).argmax())

    print(f"\n{name}, {len(scans):,} clouds\n")
    print("| Clouds | Accuracy | Same label as clean | Unknown |\n| --- | ---: | ---: | ---: |")
    clean = np.array(answers["clean"])[:, 0]
    plain = np.column_stack([unprepared, np.zeros(len(scans))])
    for title, rows in {"only centred and scaled, through `model(points)`": plain, **answers}.items():
        labels, unknown = np.array(rows).T
        shares = np.mean([labels == scans.labels, labels == clean, unknown], axis=1)
        print(f"| {title} |", *(f"{share:.1%} |" for share in shares))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="ARTIFACT|MODEL")
    parser.add_argument("--data", required=True, help="clouds that stand as the training clouds did")
    parser.add_argument("--clouds", type=int, help="default: all")
    args = parser.parse_args()
    for model_name in args.models:
        measure(model_name, args.data, args.clouds)
