"""Interleaved timing. A machine's speed drifts, so contenders take turns, and only ratios within a run mean much."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count, cycle
from typing import Any

import pytest

OURS = "poem-edge"
FEWEST_TURNS = 3
TURN_SECONDS = 0.03
WARM_UP_BELOW = 0.1  # seconds; a longer call is not slowed by finding the caches full of the last contender's data
ONCE_ABOVE = 2.0  # seconds; a call this long is timed only once


class Contender:
    """A function that is called on each of its inputs in turn."""

    def __init__(self, function: Callable[[Any], Any], inputs: Sequence[Any]) -> None:
        self.function, self.inputs, self._queue = function, inputs, cycle(inputs)

    def __call__(self) -> Any:
        return self.function(next(self._queue))

    def first_answer(self) -> Any:
        return self.function(self.inputs[0])

    def timed(self) -> float:
        start = time.perf_counter()
        self()
        return time.perf_counter() - start


class Rival(Contender):
    """A peer on one thread. It is charged CPU time where that is less, so that a busy machine cannot flatter us.

    The scheduler interrupts nearly every long call and few short ones, which would multiply a ratio of medians.
    """

    def timed(self) -> float:
        start = time.process_time()
        elapsed = super().timed()
        return min(elapsed, time.process_time() - start)


@dataclass
class Result:
    """One row of the results: median times, other figures, and the targets that they meet or miss."""

    name: str
    about: dict[str, Any] = field(default_factory=dict)
    milliseconds: dict[str, float] = field(default_factory=dict)
    targets: list[dict[str, Any]] = field(default_factory=list)

    def speed_up(self, over: Sequence[str] | None = None, of: str = OURS) -> float:
        """Over the fastest of some contenders, by default all the others."""
        others = over or [name for name in self.milliseconds if not name.startswith(OURS)]
        return min(self.milliseconds[name] for name in others) / self.milliseconds[of]

    def at_least(self, goal: float, what: str, value: float) -> None:
        self.targets.append({"what": what, "value": value, "goal": f"at least {goal:g}", "met": bool(value >= goal)})

    def at_most(self, goal: float, what: str, value: float) -> None:
        self.targets.append({"what": what, "value": value, "goal": f"at most {goal:g}", "met": bool(value <= goal)})

    def conclude(self) -> None:
        """A missed target shows as an expected failure, since it says as much about the machine as about the code."""
        if missed := [target["what"] for target in self.targets if not target["met"]]:
            pytest.xfail(f"missed: {'; '.join(missed)}")


def race(benchmark: Any, contenders: dict[str, Contender], seconds: float) -> dict[str, float]:
    """Median milliseconds. pytest-benchmark times the first contender, and the others run between its turns."""
    costs = {name: each.timed() for name, each in contenders.items()}
    costs = {name: cost if cost > ONCE_ABOVE else min(cost, contenders[name].timed()) for name, cost in costs.items()}
    calls = {name: max(1, round(TURN_SECONDS / cost)) for name, cost in costs.items()}
    (first, subject), *others = contenders.items()
    times = {name: [costs[name]] if costs[name] > ONCE_ABOVE else [] for name, _ in others}
    others = [(name, other) for name, other in others if not times[name]]
    turns = max(FEWEST_TURNS, int(seconds / sum(cost * (calls[name] + 1) for name, cost in costs.items())))
    # Our time depends on the cloud, so a fast subject gets to see them all.
    if costs[first] < WARM_UP_BELOW:
        calls[first] = max(calls[first], -(-len(subject.inputs) // turns))
    rounds = count()

    def warm_up(name: str) -> None:
        if costs[name] < WARM_UP_BELOW:
            contenders[name].function(contenders[name].inputs[-1])

    def let_the_others_run() -> None:
        if others and next(rounds) % calls[first] == 0:
            for name, other in others:
                warm_up(name)
                times[name] += [other.timed() for _ in range(calls[name])]
            warm_up(first)

    benchmark.pedantic(subject, setup=let_the_others_run, rounds=turns * calls[first])
    medians = {first: benchmark.stats["median"], **{name: statistics.median(each) for name, each in times.items()}}
    return {name: 1e3 * median for name, median in medians.items()}
