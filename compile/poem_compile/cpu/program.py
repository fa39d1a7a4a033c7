"""What code generation hands to the linker.

Each stage is a C function in the object file of each schedule:

    int32_t SYMBOL(const uint8_t *constants, const float *points, float *output, uint8_t *arena,
                   int32_t count, int32_t category, int32_t part, int32_t parts, void *probe, int32_t room);

The arena is laid out for `room` points, which is at least `count`. A scene touches little of it, and with one `room`
for every scan it touches the same pages each time.

`constants` and `arena` are aligned to 64 bytes, and the arena may hold anything on entry. `points` is (count, channels)
and `output` is (rows, channels), both dense. Stages run in order, with the same `parts` throughout a call. A parallel
stage is called once for each `part` below `parts`, on any threads; any other stage once, with part 0.

Unless `probe` is null, a stage calls the shim after each kernel has finished a run of rows:

    void PREFIX_probe(void *probe, int32_t kernel, const void *data, int32_t first, int32_t rows, const int32_t *slots);

`data` is the kernel's output for those rows. They are rows `first`, `first + 1`, ... of the whole tensor or, if `slots`
is not null, the rows it lists (centre * neighbours + position, since ball padding is skipped).
"""

from collections.abc import Mapping
from dataclasses import dataclass

from poem_kernels.instruction_sets import Machine
from poem_runtime.format.records import Arena, Kernel, Layer


@dataclass(frozen=True)
class Code:
    """Every stage, compiled for one machine."""

    machine: Machine
    object_file: bytes  # position-independent ELF
    symbols: tuple[str, ...]  # one for each stage
    additions: Mapping[str, str]  # the symbols of the functions that are not stages, by their jobs


@dataclass(frozen=True)
class Program:
    prefix: str  # begins every symbol, so that two models link into one program
    code: tuple[Code, ...]  # all read the same constants and fit the same arena
    constants: bytes
    parallel: tuple[bool, ...]  # for each stage
    arena: Arena
    input_channels: int
    output_channels: int
    output_rows: int | None  # None: a row for each point
    takes_category: bool
    max_points: int
    layers: tuple[Layer, ...]
    kernels: tuple[Kernel, ...]
    pipeline_constants: bytes = b""  # for the input pipeline, whose functions are among the additions
    pipeline_scratch: tuple[int, ...] = (0, 0)  # its bytes: a fixed part, and a part for each point
