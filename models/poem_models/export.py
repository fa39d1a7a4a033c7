"""PyTorch to ONNX, with symbolic batch and point counts and with every rounding step kept as PyTorch has it."""

import ast
import io
import itertools
import json
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import onnx
import onnx_ir as ir
import sympy
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from poem_models.geometry_onnx import add_functions
from poem_models.layers import Folding
from poem_models.networks.base import Network
from poem_models.probing import USUAL_POINTS, Example, OneCloud, called_on, copy_of
from poem_models.replacing import REPLACEMENTS, uses_in
from poem_models.user_code import current_line, first_line, line_of_trace
from poem_runtime.errors import PoemError

OPSET = 18
_RANDOM = ("rand", "bernoulli", "multinomial", "normal", "uniform")
_PRODUCTS = ("MatMul", "Gemm", "Conv")


def to_onnx(module: nn.Module, example: Example | None = None) -> onnx.ModelProto:
    """Export `module` as it is in eval mode. The module itself is left alone.

    The inputs are `points` and, for part segmentation, `category`. A module of your own may take its channels first
    or last, or one table with a batch vector. Give an `example` batch if that cannot be guessed, or the pair of it
    and the category if it takes one.

    Where the module's steps depend on the point count, as when it samples a share of the points, the export is for one
    count: the example's, or else the one that it was trained on, or else 1,024.
    """
    frozen, description = _frozen_copy(module), getattr(module, "description", None)
    with _refusing_sampling_code(frozen):
        callee, inputs = called_on(frozen, example)
    program = _exported(callee, inputs, any_count=True)
    if program is None:
        count = description.preprocessing.points if description else USUAL_POINTS
        program = _exported(*called_on(frozen, example, count), any_count=False)
    assert program is not None and program.exported_program is not None
    model = program.model
    _name_outputs(model.graph, program.exported_program.call_spec.out_spec)
    _name_nodes(model.graph, "network." if isinstance(callee, OneCloud) else "")
    _tidy(model)
    if description:
        model.metadata_props["poem.description"] = json.dumps(description.to_json())
    proto = ir.to_proto(model)
    add_functions(proto)
    return proto


def _frozen_copy(module: nn.Module) -> nn.Module:
    frozen = copy_of(module).cpu().float().eval().requires_grad_(False)
    for layer in frozen.modules():
        if isinstance(layer, Folding):
            layer.freeze()
    return frozen


class _Uncompilable(Exception):
    """No PoemError, which would be taken for the sign of an input that does not fit."""


class _NoRandomNumbers(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__.startswith(_RANDOM) and (kwargs or {}).get("generator") is None:
            raise _Uncompilable(
                f"the module draws random numbers in eval mode, at {current_line()}; "
                "to sample points there, call poem_models.geometry.farthest_points; to a dropout, pass self.training"
            )
        return func(*args, **(kwargs or {}))


@contextmanager
def _refusing_sampling_code(module: nn.Module) -> Iterator[None]:
    """While the module is tried, refuse a call of code that would take minutes to export and then not compile."""
    uses = [(use, use.function) for use in uses_in(module) if use.blocks_compiling]

    def refusal(use: str, replacement: str) -> Callable[..., None]:
        def refuse(*arguments: Any, **keywords: Any) -> None:
            raise _Uncompilable(
                f"{use}, called at {current_line()}, does not compile; poem_models.replace_geometry(net) swaps it "
                f"for poem_models.usual_geometry.{replacement}"
            )

        return refuse

    try:
        for use, _ in uses:
            use.namespace[use.name] = refusal(str(use), REPLACEMENTS[use.name].function.__name__)
        with _NoRandomNumbers():
            yield
    except _Uncompilable as error:
        raise PoemError(str(error)) from error
    finally:
        for use, function in uses:
            use.namespace[use.name] = function


def _exported(module: nn.Module, inputs: list[Tensor], any_count: bool) -> torch.onnx.ONNXProgram | None:
    """None if the export was to take any point count, and cannot."""
    points = inputs[0]
    axis = 0 if points.ndim == 2 else 1 if points.shape[1] >= points.shape[2] else 2
    sizes = [{0: "batch"} if points.ndim == 3 and len(points) > 1 else {} for _ in inputs]
    sizes[0] |= {axis: "points"} if any_count else {}
    try:
        with _quietly():
            program = torch.onnx.export(
                module,
                tuple(inputs),
                input_names=["points", "category"][: len(inputs)],
                dynamic_shapes=tuple(sizes),
                opset_version=OPSET,
                dynamo=True,
                optimize=False,  # its rewrites merge a scale into the weights before it, which changes the rounding
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        if any_count and not isinstance(module, Network):
            return None
        raise PoemError(f"cannot export the module: {first_line(error.__cause__ or error)}") from error
    assert program is not None and program.exported_program is not None
    return None if any_count and not _takes_any_count(program.exported_program, axis) else program


def _takes_any_count(program: torch.export.ExportedProgram, axis: int) -> bool:
    """PyTorch notes what it assumed about sizes, such as that a quarter of the points is 257. ONNX drops that."""
    name = program.graph_signature.user_inputs[0]
    count = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape[axis]
    if not isinstance(count, torch.SymInt) or count.node.expr.is_number:
        return False
    sizes, larger = count.node.shape_env, {count.node.expr: sympy.Integer(2 * count.node.hint + 1)}
    assumptions = itertools.chain(sizes.guards, *sizes.deferred_runtime_asserts.values())
    return all(assumption.expr.xreplace(larger) is not sympy.false for assumption in assumptions)


@contextmanager
def _quietly() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        # A failed export prints the graph that it had got to.
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _name_outputs(graph: ir.Graph, returned: pytree.TreeSpec) -> None:
    """A lone output is `logits`. Several take their keys or field names, or else are `output0`, `output1` and so on."""
    paths = pytree.tree_flatten_with_path(pytree.tree_unflatten(range(returned.num_leaves), returned))[0]
    keys = [getattr(path[-1], "key", None) or getattr(path[-1], "name", None) if path else None for path, _ in paths]
    if len(keys) != len(graph.outputs) or len(set(keys)) < len(keys) or None in keys:
        keys = [f"output{place}" for place in range(len(graph.outputs))]
    for value, key in zip(graph.outputs, keys, strict=True):
        value.name = str(key) if len(keys) > 1 else "logits"


def _name_nodes(graph: ir.Graph, wrapper: str) -> None:
    """A product takes its module's path as its name, and any other node that path followed by its operator."""
    uses: Counter[str] = Counter()
    for node in graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        # The scopes run from the root module to the operator.
        path = f"{scopes[-2]}.".removeprefix(wrapper).rstrip(".") if len(scopes) > 2 else ""
        name = path if path and node.op_type in _PRODUCTS else f"{path}/{node.op_type}".lstrip("/")
        node.name = f"{name}_{uses[name]}" if uses[name] else name
        uses[name] += 1


def _tidy(model: ir.Model) -> None:
    """Fold only what is wholly constant, and drop the exporter's notes, which hold the paths of source files.

    A node from the user's own code keeps its file's name and its line, for the compiler's messages.
    """
    optimizer.fold_constants(model)
    lines = {node: line_of_trace(node.metadata_props.get("pkg.torch.onnx.stack_trace", "")) for node in model.graph}
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(size_limit=4),
        passes.ClearMetadataAndDocStringPass(),
        passes.NameFixPass(),
    )(model)
    for node in model.graph:
        if line := lines.get(node):
            node.metadata_props["poem.source"] = line
