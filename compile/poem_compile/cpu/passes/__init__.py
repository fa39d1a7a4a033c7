"""The CPU's own rewrites, after which every node has a kernel."""

from functools import partial

from poem_compile.cpu.passes.fuse_formulas import fuse_formulas
from poem_compile.cpu.passes.fuse_products import fuse_pools, fuse_thresholds
from poem_compile.cpu.passes.prepare_kernels import prepare_kernels
from poem_compile.cpu.passes.skip_repeated_edges import skip_repeated_edges
from poem_compile.ir.rewriting import Pass
from poem_kernels.schedules.tiling import Tiling

# The passes that make the time depend on the data. Without them every product runs the dense kernel.
SHORTCUTS = ("fuse_pools", "skip_repeated_edges")


def cpu_passes(tiling: Tiling) -> dict[str, Pass]:
    """By name, in the order they run."""
    return {
        "fuse_pools": fuse_pools,
        "fuse_thresholds": fuse_thresholds,
        "skip_repeated_edges": partial(skip_repeated_edges, tiling=tiling),
        "prepare_kernels": prepare_kernels,
        "fuse_formulas": fuse_formulas,
    }
