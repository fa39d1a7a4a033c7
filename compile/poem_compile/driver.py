"""From a model to an artifact: import, generate code, choose a self-test, link."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING, Any

from poem_compile.cpu import targets
from poem_runtime.artifact import is_artifact
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Scene
from poem_runtime.format.manifest import Manifest, SelfTest

if TYPE_CHECKING:
    from onnx import ModelProto

    from poem_compile.cpu.program import Program
    from poem_compile.frontend import Imported
    from poem_compile.link.linking import Linked
    from poem_kernels.builder import Library

FAILED_ARTIFACT = "failed.poem"


class SelfTestError(PoemError):
    """The compiled code does not give the graph's answer. `artifact` is that code, for finding the layer at fault."""

    def __init__(self, message: str, artifact: Linked) -> None:
        super().__init__(message)
        self.artifact = artifact


def compile(
    model: Any,
    target: str = "host",
    *,
    name: str | None = None,
    strict: bool = False,
    example: Any = None,
    output: str | None = None,
    dump: str | os.PathLike[str] | None = None,
    labels: Sequence[str] | None = None,
    scene: Scene | None = None,
    **preprocessing: Any,
) -> Linked:
    """Compile a PyTorch module, a checkpoint, a pretrained name, an `.onnx` file or a `ModelProto`.

    The result has `save(path)` and `save_standalone(folder)`. `name` goes into the C names, as in `poem_NAME_run`.
    With `strict`, a layer that looks binary but has to run in float is an error. `example` is an input batch for a
    module whose input cannot be guessed. `output` names the output to compile, where the graph has several. `dump`
    is a folder that gets the graph after each pass and, if the code fails its self-test, the failed artifact.

    `labels` names the classes, and `scene` makes the model cover whole scans. Any other keyword is a field of
    `Preprocessing`, such as `points`, `normalisation`, `up` or `channels`. They take the place of what the model's own
    description says.
    """
    targets.find(target)
    from poem_compile.describing import described
    from poem_compile.frontend import Imported, import_onnx

    imported = model if isinstance(model, Imported) else import_onnx(to_onnx(model, example), output)
    imported = described(imported, labels, preprocessing, scene)
    folder = None if dump is None else Path(dump)
    program = generate(imported, target, name, folder)
    unpacked = [f"{layer.name} ({layer.reason})" for layer in program.layers if layer.reason]
    if strict and unpacked:
        raise PoemError(f"strict mode: these layers look binary but would run in float: {'; '.join(unpacked)}")
    return package(program, imported, target, folder)


def to_onnx(model: Any, example: Any = None) -> ModelProto | Path:
    """Anything that `compile` takes, as ONNX. PyTorch is imported only for a module, a checkpoint or a name."""
    from onnx import ModelProto

    if isinstance(model, ModelProto):
        return model
    named = isinstance(model, str | os.PathLike)
    if named and Path(model).suffix.lower() == ".onnx":
        return Path(model)
    if named and is_artifact(model):
        raise PoemError(f"{model} is already compiled; give a checkpoint, an .onnx file or a pretrained name")
    import torch

    import poem_models

    if not named and not isinstance(model, torch.nn.Module):
        raise PoemError(f"expected a PyTorch module, a ModelProto, a path or a name, found {type(model).__name__}")
    return poem_models.to_onnx(poem_models.load(model) if named else model, example)


def generate(imported: Imported, target: str = "host", name: str | None = None, dump: Path | None = None) -> Program:
    """The kernels for each of the target's machines. `imported` is left as it was."""
    from poem_compile.cpu.backend import build
    from poem_compile.describing import pipeline_plan
    from poem_compile.link.sources import symbol_prefix
    from poem_kernels import pipeline
    from poem_kernels.builder import Size

    prefix = symbol_prefix(name or (imported.description.name if imported.description else ""))
    graph = imported.graph.clone(allow_outer_scope_values=True)
    plan, scratch = pipeline_plan(imported), [Size()]

    def add_pipeline(library: Library) -> dict[str, str]:
        symbols, needed = pipeline.write(library, plan) if plan else ({}, Size())
        scratch.append(needed)
        return symbols

    program = build(graph, targets.find(target).machines, prefix, additions=add_pipeline, dump=dump)
    if plan and plan.steps.points > program.max_points:
        raise PoemError(f"this network takes at most {program.max_points:,} points, not {plan.steps.points:,}")
    constants = pipeline.constants_for(plan) if plan else b""
    return replace(program, pipeline_constants=constants, pipeline_scratch=astuple(reduce(or_, scratch)))


def package(program: Program, imported: Imported, target: str = "host", dump: Path | None = None) -> Linked:
    """Link a program with a self-test, and where this machine or QEMU can run the result, try that test at once."""
    from poem_compile.link import linking
    from poem_compile.verify import self_test

    chosen = targets.find(target)
    manifest = _manifest(program, imported, chosen)
    points = imported.input_layout.points or min(self_test.POINTS, program.max_points)
    failed = []
    for case in self_test.steady_cases(imported.graph, program.input_channels, points):
        linked = linking.link(replace(manifest, self_test=case.record), program, case, chosen.architecture)
        if not _fails_self_test(linked):
            return linked
        # A rounding flip that the shaking missed would not come back on other clouds, and a fault would.
        failed.append(linked)
        if len(failed) == self_test.TRIALS:
            break
    if dump:
        failed[0].save(dump / FAILED_ARTIFACT)
    advice = "" if dump else "compile again with --dump DIR, and "
    command = f"poem verify {(dump or Path('DIR')) / FAILED_ARTIFACT} --against MODEL"
    raise SelfTestError(f"the compiled code fails its self-test; {advice}`{command}` names the layer", failed[0])


def _fails_self_test(linked: Linked) -> bool:
    from poem_runtime.devices.runner import load_anywhere

    try:
        model = load_anywhere(linked)
    except PoemError:  # nothing here can run it
        return False
    try:
        return not model.self_test().passed
    except PoemError as error:  # it crashed, unless it was not allowed to start
        return not isinstance(error.__cause__, PermissionError)


def _manifest(program: Program, imported: Imported, target: targets.Target) -> Manifest:
    from poem_compile.link.elf_checks import machine_code

    description = imported.description
    identity = hashlib.sha256(repr((target.name, description, imported.input_layout)).encode())
    for part in (program.constants, *(code.object_file for code in program.code)):
        identity.update(part)
    return Manifest(
        id=f"{_network_digest(imported)}-{identity.hexdigest()[:8]}",
        prefix=program.prefix,
        target=target.name,
        architecture=target.architecture.name,
        variants=target.variants,
        description=description,
        input_layout=imported.input_layout,
        output_layout=imported.output_layout,
        input_channels=program.input_channels,
        output_channels=program.output_channels,
        output_rows=program.output_rows,
        takes_category=program.takes_category,
        categories=min(
            filter(None, (len(description.categories) if description else 0, imported.categories)), default=0
        ),
        max_points=program.max_points,
        arena=program.arena,
        layers=program.layers,
        kernels=program.kernels,
        code_bytes=sum(len(machine_code(code.object_file)) for code in program.code),
        constant_bytes=len(program.constants),
        self_test=SelfTest(0, "", 0),
        answer=imported.answer,
        has_pipeline=bool(program.code[0].additions),
    )


def _network_digest(imported: Imported) -> str:
    """The same for every target and C name, so that a report can gather one network's benchmarks."""
    digest = hashlib.sha256(repr((imported.description, imported.input_layout)).encode())
    for node in imported.graph:
        constants = [value.const_value for value in node.inputs if value]
        parts: list[Any] = [node.op_type, node.outputs[0].shape, *constants]
        for part in (*parts, *(attribute.value for attribute in node.attributes.values())):
            digest.update(part.tobytes() if hasattr(part, "tobytes") else repr(part).encode())
    return digest.hexdigest()[:12]
