"""Tensor programs in TVM's TIR. Each is written once, and takes its tile shapes and instructions from a schedule.

Importing the package itself needs no TVM.
"""

from functools import cache

from poem_kernels.instruction_sets import this_machine


@cache
def available() -> bool:
    """Whether this process can compile kernels and call them. TVM is imported only on a CPU that has kernels."""
    if this_machine() is None:
        return False
    try:
        import tvm
    except (ImportError, OSError):  # OSError: its shared library does not load
        return False
    return tvm.get_global_func("target.build.llvm", allow_missing=True) is not None
