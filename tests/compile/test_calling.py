"""Calling a kernel from Python, and the table of instruction sets behind it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from poem_compile.cpu import targets
from poem_kernels.calling import pointer, run
from poem_kernels.instruction_sets import INSTRUCTION_SETS
from poem_kernels.schedules import SCHEDULES


def reverse(code, step, source, target, count):
    """Through scratch, which is what calls hand on to each other."""
    scratch = code.take_scratch(per_point=4)
    for at in code.range(count):
        code.store_index(scratch, at, code.load_index(pointer(source), at) + step)
    for at in code.range(count):
        code.store_index(pointer(target), at, code.load_index(scratch, count - 1 - at))


def test_threads_call_one_kernel_with_scratch_of_their_own():
    def reversed_by_kernel(count):
        source = np.arange(count, dtype=np.int32) * count
        target = np.empty_like(source)
        run(reverse, (7,), [source, target, np.int64(count)], count)
        return np.array_equal(target, source[::-1] + 7)

    assert reversed_by_kernel(1)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(reversed_by_kernel, [10, 2_000_000, 300_000, 65, 400_000, 200_000] * 2))


def test_each_instruction_set_has_a_schedule_and_a_target():
    targeted = {machine.schedule for target in targets.TARGETS.values() for machine in target.machines}
    assert set(INSTRUCTION_SETS) == set(SCHEDULES) == targeted


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("pass", True), ("sys.modules['tvm'] = None", False), ("sys.platform = 'win32'", False)],
)
def test_whether_kernels_are_available(setting, expected):
    program = f"import sys, poem_kernels; sys.modules['torch'] = None; {setting}; print(poem_kernels.available())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == str(expected)
