"""Turning a library's functions into machine code. They are already lowered, and keep their plain C signatures."""

import atexit
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import tvm

from poem_kernels.builder import Library
from poem_kernels.instruction_sets import Machine

Result = TypeVar("Result")

# The schedule has already unrolled and vectorised, and a kernel works on a whole tile for each call. More unrolling,
# vectorising or inlining only makes the artifact larger and slower to build.
OPTIONS = [
    "-unroll-runtime:bool=0",
    "-unroll-allow-partial:bool=0",
    "-vectorize-loops:bool=0",
    "-inline-instr-cost:int=1000",
]

_busy = threading.Lock()  # LLVM's options are global


def object_file(library: Library, machine: Machine) -> bytes:
    def generate() -> bytes:
        module = _module(library, machine)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernels.o")
            module.write_to_file(str(path))
            return path.read_bytes()

    return _interruptibly(generate)


def loaded_function(library: Library, machine: Machine, name: str) -> Callable[..., Any]:
    """The library's `__tvm_ffi_NAME`, compiled into this process."""
    return _interruptibly(lambda: _module(library, machine)[name])


def _module(library: Library, machine: Machine) -> Any:
    target = {"mtriple": machine.triple, "mcpu": machine.cpu, "mattr": list(machine.features)}
    target |= {"mfloat-abi": "hard"} if machine.triple.endswith("hf") else {}
    generate = tvm.get_global_func("target.build.llvm")
    return generate(tvm.IRModule(library.functions), tvm.target.Target({"kind": "llvm", "cl-opt": OPTIONS, **target}))


def _interruptibly(work: Callable[[], Result]) -> Result:
    """Python sees Ctrl-C only between calls, so LLVM runs on a thread that can be left behind."""
    outcome: Future[Result] = Future()

    def run() -> None:
        with _busy:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    worker = threading.Thread(target=run, name="poem-llvm", daemon=True)
    try:
        worker.start()
        while worker.is_alive():
            worker.join(0.1)  # on Windows, only a wait with a limit ends at Ctrl-C
    except KeyboardInterrupt:
        atexit.register(_leave_at_once, outcome)
        raise
    return outcome.result()


def _leave_at_once(abandoned: Future[Any]) -> None:
    """An orderly exit would destroy LLVM's globals under the thread that is still using them."""
    if not abandoned.done():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(128 + signal.SIGINT)
