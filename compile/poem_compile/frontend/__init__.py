"""The importer: an ONNX model in, the row graph of `poem_compile.ir.graph` out.

It walks the nodes once (`walk`). One whose inputs are known is evaluated (`folding`). Any other goes to its handler,
which describes the result as a row-graph value with a map of its axes (`tensors`), emitting nodes through the `writer`.
Where no table can hold the result, an idiom may defer it until later nodes show what it is for.
"""

import json
import os
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from poem_compile.frontend import (  # noqa: F401 (importing a module enters its handlers and idioms)
    activations,
    addresses,
    boundary,
    geometry,
    lookups,
    neighbours,
    normalisations,
    trigonometry,
    voxels,
    windows,
)
from poem_compile.frontend.knowledge import EXACT_WHOLE
from poem_compile.frontend.outputs import Answer, answer_of
from poem_compile.frontend.reading import read_model
from poem_compile.frontend.tensors import Tensor, Unsupported
from poem_compile.frontend.walk import Walk
from poem_compile.ir import graph as rows
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Description
from poem_runtime.format.layout import Layout

__all__ = ["Imported", "import_onnx"]

DESCRIPTION_KEY = "poem.description"


@dataclass(frozen=True)
class Imported:
    graph: ir.Graph
    input_layout: Layout
    output_layout: Layout
    description: Description | None
    categories: int | None  # how many there are, if the graph takes a one-hot vector or looks the category up
    model: ir.Model  # the ONNX model, with functions inlined and only the chosen output
    tensors: dict[ir.Value, Tensor]  # where each of its computed tensors stands in the row graph
    answer: Answer = "scores"
    classes: int | None = None  # how many class numbers there are, if the answer is one


def import_onnx(source: str | os.PathLike[str] | onnx.ModelProto, output: str | None = None) -> Imported:
    """`output` names the output to compile, where the graph has several."""
    try:
        return _import(read_model(source, output))
    except Unsupported as error:
        origin = "the ONNX model" if isinstance(source, onnx.ModelProto) else os.fspath(source)
        raise PoemError(f"{origin}: {' '.join(str(error).split())}") from error


def _import(model: ir.Model) -> Imported:
    inputs = [value for value in model.graph.inputs if value.const_value is None]
    if len(inputs) not in (1, 2):
        names = ", ".join(repr(value.name) for value in inputs) or "none"
        raise Unsupported(f"its inputs are {names}; expected the points, and perhaps the category")
    # With fixed sizes such as (1, 3, 1024), only the nodes can tell the points from the channels.
    readings, failures = boundary.possible_layouts(inputs[0]), []
    while readings:
        layout, channels = readings.pop(0)
        walk = Walk(model, inputs, layout, channels)
        try:
            return _imported(walk)
        except Unsupported as error:
            if walk.build.implied_points:
                readings.insert(0, (replace(layout, points=walk.build.implied_points), channels))
            else:
                failures.append((len(walk.results), error))
    raise max(failures, key=lambda failure: failure[0])[1]


def _imported(walk: Walk) -> Imported:
    build, result = walk.build, walk.run()
    output, output_layout = boundary.output_of(build, result, walk.layout)
    answer = answer_of(walk.model.graph.outputs[0], result.kind) if rows.channels_of(output) == 1 else "scores"
    bounds = build.bounds(output)
    if answer == "class" and not bounds.within(0, EXACT_WHOLE):
        answer = "scores"
    tables = {value: x for value, x in walk.results.items() if isinstance(x, Tensor) and not x.is_deferred}
    return Imported(
        graph=build.finish(output),
        input_layout=walk.layout,
        output_layout=output_layout,
        description=_description(walk.model),
        categories=build.categories,
        model=walk.model,
        tensors=tables,
        answer=answer,
        classes=int(bounds.high) + 1 if answer == "class" else None,
    )


def _description(model: ir.Model) -> Description | None:
    text = model.metadata_props.get(DESCRIPTION_KEY)
    try:
        return None if text is None else Description.from_json(json.loads(text))
    except (ValueError, TypeError, KeyError) as error:
        raise Unsupported(f"its {DESCRIPTION_KEY} metadata is damaged: {error}") from error
