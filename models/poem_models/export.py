"""PyTorch to ONNX, with symbolic batch and point counts and with every rounding step kept as PyTorch has it."""

import ast
import copy
import itertools
import json
import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from poem_models.geometry_onnx import add_functions
from poem_models.layers import Folding
from poem_models.networks.base import Network
from poem_runtime.errors import PoemError

OPSET = 18
_EXAMPLE_POINTS = 1031  # a prime, so that no layer's width can be mistaken for it
_PRODUCTS = ("MatMul", "Gemm", "Conv")


def to_onnx(module: nn.Module, example: Tensor | None = None) -> onnx.ModelProto:
    """Export `module` as it is in eval mode. The module itself is left alone.

    The inputs are `points` and, for part segmentation, `category`. A module of your own may take its channels first
    or last; give an `example` batch if it cannot be guessed, or if the module needs one particular point count.
    """
    frozen = _frozen_copy(module)
    points = _example_for(frozen) if example is None else example.cpu().float()
    if points.ndim != 3:
        raise PoemError(f"the example must have 3 axes (batch, points, channels), not shape {tuple(points.shape)}")
    # PyTorch treats a size of 1 as fixed.
    inputs = {"points": points[:1].repeat(2, 1, 1)}
    sizes = [{0: "batch", 1 if points.shape[1] >= points.shape[2] else 2: "points"}]
    if isinstance(frozen, Network) and frozen.spec.categories:
        inputs["category"] = torch.zeros(2, dtype=torch.int64)
        sizes.append({0: "batch"})
    try:
        with _quietly():
            program = torch.onnx.export(
                frozen,
                tuple(inputs.values()),
                input_names=list(inputs),
                dynamic_shapes=tuple(sizes),
                opset_version=OPSET,
                dynamo=True,
                optimize=False,  # its rewrites merge a scale into the weights before it, which changes the rounding
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise PoemError(f"cannot export {type(module).__name__}: {_first_line(error.__cause__ or error)}") from error
    assert program is not None
    model = program.model
    _name_outputs(model.graph, program.exported_program.call_spec.out_spec)
    _name_nodes(model.graph)
    _tidy(model)
    if description := getattr(module, "description", None):
        model.metadata_props["poem.description"] = json.dumps(description.to_json())
    proto = ir.to_proto(model)
    add_functions(proto)
    return proto


def _frozen_copy(module: nn.Module) -> nn.Module:
    # Tensors left over from a training step, such as a T-Net's penalty, cannot be copied with their history.
    leftovers = [value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor)]
    frozen = copy.deepcopy(module, {id(tensor): tensor.detach() for tensor in leftovers})
    frozen.cpu().float().eval().requires_grad_(False)
    for layer in frozen.modules():
        if isinstance(layer, Folding):
            layer.freeze()
    return frozen


def _example_for(module: nn.Module) -> Tensor:
    def cloud(channels: int) -> Tensor:
        return torch.rand(2, _EXAMPLE_POINTS, channels, generator=torch.Generator().manual_seed(0))

    if isinstance(module, Network):
        return cloud(module.spec.channels)
    first_width = [parameter.shape[1] for parameter in module.parameters() if parameter.ndim > 1][:1]
    failures = []
    for channels, channels_first in itertools.product(dict.fromkeys([3, *first_width]), (False, True)):
        points = cloud(channels).mT.contiguous() if channels_first else cloud(channels)
        try:
            module(points)
            return points
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            failures.append(error)
    raise PoemError(
        f"{type(module).__name__} takes neither (batch, points, channels) nor (batch, channels, points); "
        f"pass to_onnx an example ({_first_line(failures[0])})"
    )


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def _quietly() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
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


def _name_nodes(graph: ir.Graph) -> None:
    """A product takes its module's path as its name, and any other node that path followed by its operator."""
    uses: Counter[str] = Counter()
    for node in graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        path = scopes[-2] if len(scopes) > 2 else ""  # the scopes run from the root module to the operator
        name = path if path and node.op_type in _PRODUCTS else f"{path}/{node.op_type}".lstrip("/")
        node.name = f"{name}_{uses[name]}" if uses[name] else name
        uses[name] += 1


def _tidy(model: ir.Model) -> None:
    """Fold only what is wholly constant, and drop the exporter's notes, which hold the paths of source files."""
    optimizer.fold_constants(model)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(size_limit=4),
        passes.ClearMetadataAndDocStringPass(),
        passes.NameFixPass(),
    )(model)
