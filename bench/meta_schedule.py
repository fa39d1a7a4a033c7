"""What TVM's MetaSchedule makes of PointNet's hottest layer, a pooled 128 x 1024 1-bit product on 1,024 points.

    pip install apache-tvm-ffi==0.1.14.post0   # with 0.1.16, TVM crashes when it serialises a function
    python bench/meta_schedule.py --trials 32

Its schedules are sampled at random, with no cost model. Compare the best with the pooled product in
`test_peaks.py`, which does the same work.
"""

import argparse
import timeit
from collections.abc import Iterator
from functools import partial

import numpy as np
import tvm
from tvm import te, tirx
from tvm.s_tir import meta_schedule

from poem_compile.cpu import targets

POINTS, INPUTS, CHANNELS = 1024, 128, 1024


def layer(word: str) -> tirx.PrimFunc:
    words = INPUTS // np.iinfo(word).bits
    x, weights = te.placeholder((POINTS, words), word), te.placeholder((words, CHANNELS), word)
    k, point = te.reduce_axis((0, words)), te.reduce_axis((0, POINTS))
    counts = te.compute((POINTS, CHANNELS), lambda p, c: te.sum(tirx.popcount(x[p, k] ^ weights[k, c]), k), "counts")
    return te.create_prim_func([x, weights, te.compute((CHANNELS,), lambda c: te.min(counts[point, c], point), "pool")])


def candidate_times(word: str, target: tvm.target.Target, trials: int) -> Iterator[float]:
    context = meta_schedule.TuneContext(
        layer(word),
        target=target,
        space_generator="post-order-apply",
        search_strategy="replay-trace",
        rand_state=1,
        num_threads=1,
    )
    context.pre_tuning(max_trials=trials, num_trials_per_iter=trials, design_spaces=context.generate_design_space())
    words = INPUTS // np.iinfo(word).bits
    arrays = [tvm.runtime.tensor(np.ones(shape, word)) for shape in ((POINTS, words), (words, CHANNELS), CHANNELS)]
    for candidate in context.generate_measure_candidates():
        function = tirx.build(candidate.sch.mod, target)
        yield min(timeit.repeat(partial(function, *arrays), number=1, repeat=3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=32, help="for each width of word")
    trials = parser.parse_args().trials
    machine = targets.find("host").machines[-1]
    target = tvm.target.Target({"kind": "llvm", "mcpu": machine.cpu, "mattr": list(machine.features), "num-cores": 1})
    for word in ("uint8", "uint64"):
        seconds = min(candidate_times(word, target, trials))
        print(
            f"{word} words: {seconds * 1e6:.0f} µs, {POINTS * INPUTS * CHANNELS / seconds / 1e9:.0f} G multiply-adds/s"
        )


if __name__ == "__main__":
    main()
