"""An artifact's image run as the program `poem-run`: directly, or under QEMU if it is for another CPU."""

import io
import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poem_runtime.artifact import Artifact
from poem_runtime.errors import PoemError
from poem_runtime.execution import cpu
from poem_runtime.execution.engine import Observation, Reals, SelfTestResult, as_float32
from poem_runtime.execution.model import Model, checked_threads, load
from poem_runtime.format.manifest import Manifest

PROGRAM = "poem-run"
CLOUDS = "clouds.npy"
# Each architecture's emulator and its default CPU. On ARM that is the oldest core that the targets support.
QEMU = {"x86_64": ("qemu-x86_64", "max"), "aarch64": ("qemu-aarch64", "cortex-a53"), "armv7": ("qemu-arm", "cortex-a7")}


def emulator(manifest: Manifest, qemu_cpu: str | None = None) -> list[str]:
    """What goes before `poem-run` on a command line: nothing, if it runs here and no emulated CPU is asked for."""
    if qemu_cpu is None and cpu.runs_here(manifest):
        return []
    name, default_cpu = QEMU[manifest.architecture]
    if "avx512f" in manifest.variants[-1].features and qemu_cpu is None:
        raise PoemError(f"{cpu.problem(manifest)} (QEMU cannot emulate AVX-512)")
    program = shutil.which(name) or shutil.which(f"{name}-static")
    if program is None:
        raise PoemError(f"{cpu.problem(manifest) or f'{name} is missing'}, or install qemu-user to emulate it")
    return [program, "-cpu", qemu_cpu or default_cpu]


def files_for(artifact: Artifact, clouds: NDArray[Any] | None) -> Mapping[str, bytes]:
    """What must be in the folder where `poem-run` starts."""
    if clouds is None:
        return {PROGRAM: artifact.image}
    saved = io.BytesIO()
    np.save(saved, as_float32(clouds))
    return {PROGRAM: artifact.image, CLOUDS: saved.getvalue()}


def execute(
    artifact: Artifact, arguments: Sequence[str], clouds: NDArray[Any] | None = None, launcher: Sequence[str] = ()
) -> bytes:
    """What `poem-run ARGUMENTS` prints. `clouds` are there for it as the file CLOUDS."""
    with tempfile.TemporaryDirectory(prefix="poem-") as folder:
        for name, content in files_for(artifact, clouds).items():
            Path(folder, name).write_bytes(content)
        Path(folder, PROGRAM).chmod(0o700)
        try:
            done = subprocess.run([*launcher, f"./{PROGRAM}", *arguments], cwd=folder, capture_output=True)
        except PermissionError as error:
            raise PoemError(
                f"programs cannot run from {tempfile.gettempdir()}; set TMPDIR to another folder"
            ) from error
    # A failed self-test is a result, printed with a non-zero status.
    if done.returncode and not (arguments[0] == "verify" and done.stdout):
        raise PoemError(last_message(done.stderr) or f"{PROGRAM} ended with status {done.returncode}")
    return done.stdout


def last_message(errors: bytes) -> str:
    return errors.decode(errors="replace").strip().rpartition("\n")[2].removeprefix(f"{PROGRAM}: ")


class Emulated:
    """An `Engine` that starts QEMU for each call."""

    emulated = True

    def __init__(self, artifact: Artifact, threads: int, launcher: Sequence[str]) -> None:
        self.threads = threads
        self._artifact = artifact
        self._launcher = launcher

    def run(self, clouds: NDArray[Any], categories: Sequence[int], output: Reals) -> None:
        for category in set(categories):
            chosen = np.equal(categories, category)
            printed = self._network(clouds[chosen], category, "--threads", str(self.threads))
            output[chosen] = np.frombuffer(printed, "<f4").reshape(-1, *output.shape[1:])

    def observe(self, cloud: NDArray[Any], category: int, output: Reals) -> list[Observation]:
        stream = io.BytesIO(self._network(cloud, category, "--trace"))
        seen = []
        while (kernel := int.from_bytes(stream.read(4), "little", signed=True)) >= 0:
            count, size = np.frombuffer(stream.read(8), "<i4").tolist()
            seen.append(Observation(kernel, np.frombuffer(stream.read(4 * count), "<i4"), stream.read(count * size)))
        output[...] = np.frombuffer(stream.read(), "<f4").reshape(output.shape)
        return seen

    def self_test(self) -> SelfTestResult:
        arguments = ["verify", "--json", "--threads", str(self.threads)]
        result = json.loads(execute(self._artifact, arguments, launcher=self._launcher))["self_test"]
        difference = np.inf if result["difference"] is None else result["difference"]
        return SelfTestResult(result["passed"], difference, result["schedule"])

    def _network(self, clouds: NDArray[Any], category: int, *options: str) -> bytes:
        chosen = ["--category", str(category)] if self._artifact.manifest.takes_category else []
        return execute(self._artifact, ["network", CLOUDS, *chosen, *options], clouds, self._launcher)


def load_anywhere(artifact: Artifact, threads: int = 1, qemu_cpu: str | None = None) -> Model:
    """Like `load`, but under `qemu-user` if the artifact is for another CPU or `qemu_cpu` names one."""
    launcher = emulator(artifact.manifest, qemu_cpu)
    if not launcher:
        return load(artifact, threads)
    return Model(artifact.manifest, Emulated(artifact, checked_threads(threads), launcher))
