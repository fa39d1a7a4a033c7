"""Two checks on a program's memory: a dry run of its plan, and a real run between pages that may not be touched."""

import ctypes
import faulthandler
import mmap
import os
import signal
from itertools import product

import numpy as np

from poem_compile.cpu.calls import KERNELS
from poem_compile.cpu.memory import MOST_SLICES, element_of, stride_of
from poem_compile.cpu.operators import SLICES, Columns, keeper_of
from poem_compile.cpu.passes import cpu_passes
from poem_compile.cpu.plan import Plan
from poem_compile.cpu.stages import EdgeLoop, is_edges, reads
from poem_compile.ir.graph import channels_of, rows_of
from poem_compile.ir.types import CLOUD
from poem_compile.link import toolchain
from poem_compile.passes import optimise
from poem_kernels.geometry.columns import column_bytes_per_point
from poem_kernels.schedules.tiling import Tiling
from poem_runtime.execution.library import open_library


def plan_of(graph):
    optimise(graph, cpu_passes(Tiling()))
    return Plan(graph, Tiling())


class Memory:
    """Which buffers still hold what was written to them."""

    def __init__(self, placement, points, limit):
        self.starts = {key: at.fixed + at.per_point * points for key, at in placement.offsets.items()}
        for name, region in placement.regions.items():  # with a cell for each point
            self.starts |= {key: self.starts[name] + at for key, at in Memory(region, points, 0).starts.items()}
        self.limit, self.intact = limit, {}

    def write(self, key, size):
        start, end = self.starts[key], self.starts[key] + size
        assert end <= self.limit, f"{key} ends outside its part of the arena"
        self.intact = {other: span for other, span in self.intact.items() if span[1] <= start or end <= span[0]}
        self.intact[key] = start, end

    def read(self, key):
        assert key in self.intact, f"{key} is overwritten before it is read"


def dry_run(plan, points):
    """Follow the kernels through two tiles of each stage and two trips of each edge loop. Return the buffers read.

    It knows nothing of lifetimes: a kernel writes first and reads afterwards, as one that is half done has.
    """
    tiled = -(-points // plan.tiling.rows) * plan.tiling.rows
    shared = Memory(plan.shared, tiled, plan.arena.size(points, threads=0))
    count = 0
    for stage, placement in zip(plan.stages, plan.private, strict=True):
        private = Memory(placement, tiled, plan.tile_bytes)

        def buffer(value, loop, stage=stage, private=private):
            if keeper_of(value):
                return private, (value.producer(), 0), 0
            if value in shared.starts:
                rows = rows_of(value)[0]
                rows = MOST_SLICES if (rows,) == SLICES else points if isinstance(rows, str) else rows
                writer = value.producer()
                if writer.op_type == "Columns":
                    among = Columns.of(writer).among or rows
                    return (
                        shared,
                        value,
                        min(rows, among) * column_bytes_per_point(element_of(value), channels_of(value)),
                    )
                return shared, value, rows * stride_of(value)
            if is_edges(value):
                return private, (loop, value), loop.edges_per_trip * stride_of(value)
            return private, value, (1 if stage.rows == CLOUD else stage.tile_rows) * stride_of(value)

        for tile, step in product(range(1 if stage.rows == CLOUD else 2), stage.steps):
            loop = step if isinstance(step, EdgeLoop) else None
            for trip in range(2 if loop else 1):
                lists = [(loop, number) for number in range(len(loop.indices))] if loop else []
                for key in lists:
                    private.write(key, 4 * loop.list_bytes)
                for node in loop.nodes if loop else [step]:
                    states = dict(enumerate(KERNELS[node.op_type].state_sizes(node, loop, plan.tiling)))
                    for number, size in states.items() if tile == trip == 0 else ():
                        private.write((node, number), size)
                    memory, key, size = buffer(node.outputs[0], loop)
                    if node.op_type != "Store" and size:
                        if (memory is shared and tile) or (trip and not is_edges(node.outputs[0])):
                            memory.read(key)  # its earlier rows
                        memory.write(key, size)
                    wanted = [buffer(value, loop)[:2] for value, _ in reads(node)]
                    wanted += [(private, key) for key in (*lists, *((node, number) for number in states))]
                    for memory, key in wanted:
                        memory.read(key)
                    count += len(wanted)
    return count


def guarded(content, at_end, writable=True):
    """The address of a copy of some bytes, which lie right after or right before a page that may not be touched."""
    page, size = mmap.PAGESIZE, len(content) + -len(content) % mmap.PAGESIZE
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    # A stray access may skip a page, so each guard is many of them.
    start = libc.mmap(None, ctypes.c_size_t(size + 512 * page), 0, flags, -1, ctypes.c_long(0)) + 256 * page
    span = ctypes.c_void_p(start), ctypes.c_size_t(size)
    assert libc.mprotect(*span, mmap.PROT_READ | mmap.PROT_WRITE) == 0
    address = start + (size - len(content)) * at_end
    ctypes.memmove(address, content, len(content))
    assert libc.mprotect(*span, mmap.PROT_READ | mmap.PROT_WRITE * writable) == 0
    return address


class GuardedProgram:
    """A program's stages, called straight from their object file with no shim. The arena starts out as NaNs."""

    def __init__(self, program, arena_shortfall=0):
        self.program, self.shortfall, code = program, arena_shortfall, program.code[0]
        flags = "-z", "undefs", f"--defsym={program.prefix}_probe=0"
        library = open_library(toolchain.link([code.object_file], *toolchain.SHARED, *flags))
        number, address = ctypes.c_int32, ctypes.c_void_p
        signature = ctypes.CFUNCTYPE(number, *[address] * 4, *[number] * 4, address, number)
        self.stages = [signature((symbol, library)) for symbol in code.symbols]

    def __call__(self, cloud, category=0, parts=1):
        """The output, or None if a guard was touched. It runs in a child process, against each guard in turn."""
        shape = self.program.output_rows or len(cloud), self.program.output_channels
        results = np.frombuffer(mmap.mmap(-1, 8 * shape[0] * shape[1]), np.float32).reshape(2, *shape)
        if not (child := os.fork()):
            try:
                faulthandler.disable()
                for at_end, result in enumerate(results):
                    self._run(cloud, category, parts, at_end, result)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == -signal.SIGSEGV:
            return None
        assert status == 0 and results[0].tobytes() == results[1].tobytes()
        return results[0]

    def _run(self, cloud, category, parts, at_end, result):
        program = self.program
        arena = guarded(b"\xff" * (program.arena.size(len(cloud), parts) - self.shortfall), at_end)
        constants, points = (guarded(given, at_end, writable=False) for given in (program.constants, cloud.tobytes()))
        output = guarded(bytes(result.nbytes), at_end)
        for stage, parallel in zip(self.stages, program.parallel, strict=True):
            for part in range(parts if parallel else 1):
                stage(constants, points, output, arena, len(cloud), category, part, parts, None, len(cloud))
        ctypes.memmove(result.ctypes.data, output, result.nbytes)
