"""Whether a classifier's confidence can be trusted, and how it copes with what a scanner sees.

    python bench/confidence.py poemnet-scans ... --data modelnet40_test.npz --sweeps FOLDER

The calibration error is the gap between confidence and accuracy, averaged over ten bins of confidence. FOLDER holds
whole LiDAR sweeps, which are no object. None of these clouds is made by the code that augments the training.
"""

import argparse
from pathlib import Path

import numpy as np

from poem_cli.runnable import open_artifact
from poem_models import data
from poem_runtime import load, read_cloud
from poem_runtime.preparation.rotations import random_rotations

NOISE_CLOUDS = 200


def one_side(cloud: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The 70% of the points on one side, thinned to 200, with noise of a hundredth of the radius."""
    side = cloud[np.argsort(cloud @ (random.normal(size=3) * [1, 1, 0.3]))[: len(cloud) * 7 // 10]]
    return random.permutation(side)[:200] + random.normal(0, 0.01, (200, 3))


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    bins = np.minimum(10 * confidence, 9).astype(int)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="ARTIFACT|MODEL")
    parser.add_argument("--data", required=True, help="shapes of the models' classes")
    parser.add_argument("--sweeps", type=Path, required=True)
    args = parser.parse_args()
    split, random = data.load(args.data), np.random.default_rng(0)
    turned = split.points @ random_rotations(len(split), "z", random)
    shapes = {
        "as they stand": split.points,
        "any heading": turned,
        "one side, 200 noisy points": [one_side(cloud, random) for cloud in turned],
    }
    strangers = {
        "Gaussian noise": random.normal(size=(NOISE_CLOUDS, 1024, 3)),
        "uniform noise": random.random((NOISE_CLOUDS, 1024, 3)),
        "whole sweeps": [read_cloud(path).points for path in sorted(args.sweeps.rglob("*.laz"))],
    }
    print("| Model | Clouds | Accuracy | Calibration error | Unknown |\n| --- | --- | ---: | ---: | ---: |")
    for name in args.models:
        model = load(open_artifact(name))
        for title, clouds in (shapes | strangers).items():
            answers = [(found.index, found.confidence, found.unknown) for found in map(model.predict, clouds)]
            labels, confidence, unknown = np.array(answers).T
            scores = "| "
            if title in shapes:
                right = labels == split.labels
                scores = f"{right.mean():.1%} | {calibration_error(confidence, right):.1%}"
            print(f"| `{Path(name).stem}` | {len(clouds):,}: {title} | {scores} | {unknown.mean():.1%} |")


if __name__ == "__main__":
    main()
