"""A process that does nothing but train can keep the memory that it frees."""

import ctypes
import mmap
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HEAP_BYTES = 2**30


def keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the kernel, and the next step faults it in again.

    The heap is also grown at once, without touching it, so that it can be marked for huge pages.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for threshold in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        libc.mallopt(threshold, 2 * _HEAP_BYTES - 1)
    libc.valloc.restype = ctypes.c_void_p
    heap = ctypes.c_void_p(libc.valloc(ctypes.c_size_t(_HEAP_BYTES)))
    libc.madvise(heap, ctypes.c_size_t(_HEAP_BYTES), mmap.MADV_HUGEPAGE)
    libc.free(heap)
