"""The implicit embedding's results on the Stanford bunny (Stanford Computer Graphics Laboratory).

    python bench/bunny.py bun_zipper.ply --out bunny

Takes any cloud file, or an .npz file with `vertices`. Prints tables of how steady each frame's axes are and how well
the extreme learning machine fits the field. Writes them to tables.md, with a picture of the fit in field.png.
"""

import argparse
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.spatial import cKDTree
from scipy.stats import ortho_group

import poem_runtime
from poem_models.embedding import ImplicitEmbedding
from poem_runtime import frames
from poem_runtime.files import replacing, write_atomically

SUBSET_SIZES = (10_000, 5_000, 1_000)
REPEATS = 10
PUBLISHED_ERRORS = {256: 0.0435, 512: 0.0485, 1024: 0.0545, 2048: 0.0584}


def read(path: Path) -> np.ndarray:
    points = np.load(path)["vertices"] if path.suffix == ".npz" else poem_runtime.read_cloud(path).points
    points = points - points.mean(axis=0, dtype=np.float64)
    return points / np.linalg.norm(points, axis=1).max()


def subset(points: np.ndarray, size: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(points)[:size]


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"{title}\n", *lines, ""])


def principal_axes(points: np.ndarray) -> np.ndarray:
    return np.linalg.svd(points - points.mean(axis=0), full_matrices=False)[2].T


def steadiness(points: np.ndarray) -> str:
    def row(name: str, axes: Callable[[np.ndarray], np.ndarray], signed: bool = True) -> list[str]:
        cells = [name]
        for size in SUBSET_SIZES:
            first = np.array([axes(subset(points, size, seed))[:, 0] for seed in range(REPEATS)])
            cosines = (first @ first.T)[np.triu_indices(REPEATS, 1)]
            cosines = cosines if signed else np.abs(cosines)
            cells.append(f"{cosines.mean():.4f} ({cosines.std():.1e})")
        return cells

    rows = [row("PCA, signs as the SVD gives them", principal_axes), row("PCA, up to sign", principal_axes, False)]
    for count in (50_000, 10_000, 5_000):
        basis = partial(frames.field_basis, samples=frames.ball_samples(count))
        rows.append(row(f"Field SVD, {count:,} samples", basis))
    title = f"The first axis over {REPEATS} random subsets: mean (deviation) of the pairwise cosine."
    return table(title, ["Method", *(f"{size:,} points" for size in SUBSET_SIZES)], rows)


def following(points: np.ndarray) -> str:
    cloud, turns = subset(points, 1024, 0), ortho_group.rvs(3, REPEATS, random_state=0)
    rows = []
    for name in frames.FRAMES:
        axes = frames.canonical_axes(cloud, name)
        turned = [(turn @ frames.canonical_axes(cloud @ turn, name) * axes).sum(axis=0) for turn in turns]
        others = (frames.canonical_axes(subset(points, 1024, seed), name) for seed in range(1, REPEATS + 1))
        resampled = [(other * axes).sum(axis=0) for other in others]
        rows.append([name, *(f"{np.mean(found):.4f}, {np.min(found):.4f}" for found in (resampled, turned))])
    title = "All three signed axes at 1,024 points: mean and least cosine to where they should be."
    return table(title, ["Frame", "Sampled again", "Rotated or reflected"], rows)


def fit(tree: cKDTree, embedding: ImplicitEmbedding, centres: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The true and the fitted field (2, centres, offsets). The fit sees only the embedding's own offsets."""
    seen, truth = (tree.query(centres[:, None] + places)[0] for places in (embedding.offsets.numpy(), offsets))
    embedded = torch.from_numpy(seen).float() @ embedding.solver
    return np.stack([truth, embedding.reconstruct(embedded, torch.from_numpy(offsets).float()).numpy()])


def reconstruction(points: np.ndarray) -> str:
    whole, sparse = cKDTree(points), cKDTree(subset(points, 1024, 0))
    rows = []
    for samples, published in PUBLISHED_ERRORS.items():
        rows.append([f"{samples:,}", f"{published:.4f}"])
        for tree, centres, radius in ((whole, np.zeros((1, 3)), 1.0), (sparse, sparse.data[:32], 0.3)):
            embedding = ImplicitEmbedding(radius, samples)
            for offsets in (embedding.offsets.numpy(), radius * frames.ball_samples(2048, seed=7)):
                truth, fitted = fit(tree, embedding, centres, offsets)
                rows[-1].append(f"{np.sqrt(np.mean((truth - fitted) ** 2)):.4f}")
    balls = [f"{ball}, {where}" for ball in ("Unit ball", "Radius 0.3") for where in ("fitted samples", "new samples")]
    return table("Root mean square error of the fit with 256 hidden units.", ["Samples", "Published", *balls], rows)


def picture(points: np.ndarray) -> Figure:
    figure = Figure(figsize=(10, 6), layout="constrained")
    sparse, steps = subset(points, 1024, 0), np.linspace(-1, 1, 101)
    x, y = np.meshgrid(steps, steps)
    disc = np.stack([x, y, np.zeros_like(x)], axis=2).reshape(-1, 3)
    on_the_back = sparse[np.argmin(np.linalg.norm(sparse - [0.3, 0.35, 0], axis=1))]
    views = [("Whole shape", points, np.zeros(3), 1.0), ("One of 1,024 points", sparse, on_the_back, 0.3)]
    for row, (name, cloud, centre, radius) in zip(figure.subplots(2, 3), views, strict=True):
        truth, fitted = fit(cKDTree(cloud), ImplicitEmbedding(radius), centre[None], radius * disc)
        panels = {"distance": truth, "reconstruction": fitted, "absolute error": np.abs(truth - fitted)}
        for axes, (what, values) in zip(row, panels.items(), strict=True):
            image = np.where(x * x + y * y <= 1, values.reshape(x.shape), np.nan)
            shown = axes.imshow(image, origin="lower", extent=(-radius, radius) * 2, vmin=0, vmax=truth.max())
            axes.set_title(f"{name}: {what}", fontsize=10)
        figure.colorbar(shown, ax=row)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cloud", type=Path)
    parser.add_argument("--out", type=Path, default=Path("build/bunny"))
    args = parser.parse_args()
    points = read(args.cloud)
    tables = "\n".join(measure(points) for measure in (steadiness, following, reconstruction))
    print(tables)
    write_atomically(args.out / "tables.md", tables.encode())
    with replacing(args.out / "field.png") as partial_file:
        picture(points).savefig(partial_file, format="png", dpi=80)


if __name__ == "__main__":
    main()
