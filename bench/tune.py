"""Search this machine's tile sizes, by timing whole networks with one setting changed at a time.

    python bench/tune.py pointnet-modelnet40 pointnet2-modelnet40 --data modelnet40_train.npz

Each figure is the time over that of the current settings, in the same turns. Copy a winner into the schedule, and
run again until none is left. The script runs on a board too, where it searches that board's schedule.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import poem_compile
import poem_runtime
from poem_cli.samples import sample_clouds
from poem_compile.cpu import backend, targets
from poem_compile.frontend import Imported, import_onnx
from poem_kernels.instruction_sets import this_machine
from poem_kernels.schedules import SCHEDULES, Schedule
from speed.timing import Contender

TILING = {
    "rows": (96, 192, 384),
    "edges": (256, 512, 1024, 2048),
    "kept_results": (4096, 8192),
    "least_kept_work": (8192, 65536),
    "block_points": (64, 128),
    "first_rows": (24, 48),
    "strip_vectors": (2, 4),
}
TABULATION = {"words": (1, 2), "vectors": (2, 4, 8), "least_rows": (96, 192), "key_bits": (4, 5, 6)}
# Heights divide the row granule, and a lookup serves two rows.
REAL_TILES = ((4, 2), (6, 2), (2, 4), (4, 4), (6, 4))
BIT_TILES = ((2, 2), (2, 4), (4, 2), (4, 4))
TURNS = 9


def trials(now: Schedule) -> Iterator[tuple[str, Schedule]]:
    """The schedule with each setting changed in turn."""
    for rows, vectors in REAL_TILES:
        yield f"real tile {rows} x {vectors}", replace(now, real_rows=rows, real_vectors=vectors)
    for rows, vectors in BIT_TILES:
        yield f"1-bit tile {rows} x {vectors}", replace(now, bit_tile=replace(now.bit_tile, rows=rows, vectors=vectors))
    yield "no tabulation", replace(now, tabulation=None)
    for part, choices in (("tabulation", TABULATION), ("tiling", TILING)):
        for field, values in choices.items() if getattr(now, part) else ():
            for value in values:
                yield f"{part} {field} {value}", replace(now, **{part: replace(getattr(now, part), **{field: value})})


def build(imported: Imported, schedule: Schedule, path: Path) -> poem_runtime.Model:
    machines = targets.find("host").machines
    graph = imported.graph.clone(allow_outer_scope_values=True)
    schedules = {name: replace(other, tiling=schedule.tiling) for name, other in SCHEDULES.items()}
    schedules[this_machine().schedule] = schedule
    poem_compile.package(backend.build(graph, machines, "poem_tuned", schedules=schedules), imported).save(path)
    return poem_runtime.load(path)


def relative_time(tried: poem_runtime.Model, current: poem_runtime.Model, clouds: np.ndarray) -> float:
    category = 0 if current.manifest.takes_category else None
    if tried(clouds, category).tobytes() != current(clouds, category).tobytes():
        raise SystemExit("this setting changes the answers")
    pair = [Contender(lambda batch, model=model: model(batch, category), [clouds]) for model in (tried, current)]
    return statistics.median(pair[0].timed() / pair[1].timed() for _ in range(TURNS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="checkpoints, .onnx files or pretrained names")
    parser.add_argument("--data", help="a training set or a .npy batch (default: generated shapes)")
    parser.add_argument("--only", default="", help="try just the settings whose names contain this")
    args = parser.parse_args()
    networks = [import_onnx(poem_compile.to_onnx(model)) for model in args.models]
    now = SCHEDULES[this_machine().schedule]
    with tempfile.TemporaryDirectory() as folder:
        paths = (Path(folder, f"{number}.poem") for number in range(sys.maxsize))
        current = [build(network, now, next(paths)) for network in networks]
        inputs = [sample_clouds(model.manifest, args.data, 16)[0] for model in current]
        print(f"{'':32}" + "".join(f"{Path(model).stem:>26}" for model in args.models))
        for label, schedule in trials(now):
            if args.only in label and schedule != now:
                tried = [build(network, schedule, next(paths)) for network in networks]
                ratios = map(relative_time, tried, current, inputs)
                print(f"{label:32}" + "".join(f"{ratio:26.3f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
