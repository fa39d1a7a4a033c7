"""Sharing a kernel's jobs among PyTorch's threads."""

import ctypes
from itertools import pairwise
from typing import Any

import torch

from poem_kernels.calling import Body, numbers_of, routine

# Runs a function on each thread of PyTorch's OpenMP team. A build without it gets one thread.
_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def spread(body: Body, settings: tuple, arguments: list[Any], jobs: int) -> None:
    """Share independent jobs among PyTorch's threads. `body` also gets its first job and its count.

    OpenMP's workers spin between PyTorch's operators, so threads of our own would have to fight them for the cores.
    """
    call, numbers = routine(body, settings, len(arguments) + 2), numbers_of(arguments)
    threads = min(torch.get_num_threads(), jobs)
    if threads <= 1 or _PARALLEL is None:
        call([*numbers, 0, jobs])
        return
    edges = [jobs * thread // threads for thread in range(threads + 1)]
    waiting = iter([[*numbers, first, last - first] for first, last in pairwise(edges)])
    raised: list[BaseException] = []

    def work(_: Any) -> None:
        try:
            for share in waiting:
                call(share)
        except BaseException as error:  # ctypes would swallow it, and Ctrl-C with it
            raised.append(error)

    _PARALLEL(_WORK(work), None, torch.get_num_threads(), 0)
    work(None)
    if raised:
        raise raised[0]
