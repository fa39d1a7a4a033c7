"""Search this machine's tile sizes, by timing whole networks with one setting changed at a time.

    python bench/tune.py pointnet-modelnet40 pointnet2-modelnet40 --data modelnet40_train.npz

Each figure is the time over that of the current settings, in the same turns. Copy a winner into the source, and run
again until none is left. The script runs on a board too, where it searches that board's schedule.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import poem_compile
import poem_runtime
from poem_cli.samples import sample_clouds
from poem_compile import backend, driver, targets  # noqa: F401  (backend loads every module that has a constant)
from poem_compile.frontend import Imported, import_onnx
from poem_kernels.schedules import SCHEDULES, Schedule
from speed.timing import Contender

CONSTANTS = {
    "TILE_ROWS": (96, 192, 384),
    "TILE_EDGES": (256, 512, 1024, 2048),
    "MOST_BLOCK_POINTS": (64, 128),
    "FIRST_ROWS": (24, 48),
    "STRIP_VECTORS": (2, 4),
    "KEY_BITS": (4, 5, 6),
    "KEPT_RESULTS": (4096, 8192),
    "LEAST_MULTIPLY_ADDS": (8192, 65536),
}
# Heights divide the row granule, and a lookup serves two rows.
REAL_TILES = ((4, 2), (6, 2), (2, 4), (4, 4), (6, 4))
BIT_TILES = ((2, 2), (2, 4), (4, 2), (4, 4))
TURNS = 9


def schedules(now: Schedule) -> Iterator[tuple[str, Schedule]]:
    for rows, vectors in REAL_TILES:
        yield f"real tile {rows} x {vectors}", replace(now, real_rows=rows, real_vectors=vectors)
    for rows, vectors in BIT_TILES:
        yield f"1-bit tile {rows} x {vectors}", replace(now, counter=replace(now.counter, rows=rows, vectors=vectors))
    if tables := now.table_counter:
        yield "no tables", replace(now, table_counter=None)
        for field, values in {"words": (1, 2), "vectors": (2, 4, 8), "least_rows": (96, 192)}.items():
            for value in values:
                yield f"table {field} {value}", replace(now, table_counter=replace(tables, **{field: value}))


def trials() -> Iterator[tuple[str, list]]:
    """Each change, as patches. A constant is patched in every module that has imported it."""
    name = targets.find("host").machines[-1].schedule
    for label, schedule in schedules(SCHEDULES[name]):
        if schedule != SCHEDULES[name]:
            yield label, [mock.patch.dict(SCHEDULES, {name: schedule})]
    modules = [module for path, module in sys.modules.items() if path.startswith("poem_compile.")]
    for constant, values in CONSTANTS.items():
        homes = [module for module in modules if hasattr(module, constant)]
        for value in set(values) - {getattr(homes[0], constant)}:
            yield f"{constant} {value}", [mock.patch.object(home, constant, value) for home in homes]


def build(imported: Imported, patches: list, path: Path) -> poem_runtime.Model:
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        poem_compile.compile(imported).save(path)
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
    networks = [import_onnx(driver.to_onnx(model)) for model in args.models]
    with tempfile.TemporaryDirectory() as folder:
        paths = (Path(folder, f"{number}.poem") for number in range(sys.maxsize))
        current = [build(network, [], next(paths)) for network in networks]
        inputs = [sample_clouds(model.manifest, args.data, 16)[0] for model in current]
        print(f"{'':28}" + "".join(f"{Path(model).stem:>26}" for model in args.models))
        for label, patches in trials():
            if args.only in label:
                tried = [build(network, patches, next(paths)) for network in networks]
                ratios = map(relative_time, tried, current, inputs)
                print(f"{label:28}" + "".join(f"{ratio:26.3f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
