"""Handlers for matrix products. MatMul, Gemm, Conv and Einsum are all one contraction over named axes."""

import math
from collections.abc import Sequence
from itertools import permutations

import numpy as np
import onnx_ir as ir

from poem_compile.frontend.arithmetic import per_channel
from poem_compile.frontend.calls import OnnxCall, handles
from poem_compile.frontend.reductions import reduced, spanned_axes
from poem_compile.frontend.tensors import (
    Operand,
    Tensor,
    Unsupported,
    aligned,
    along_channels,
    lift,
    numbered,
    reshaped,
    settled,
    squeezed,
    transposed,
    unsqueezed,
)
from poem_compile.frontend.writer import GraphWriter
from poem_compile.ir import graph as rows

Labels = Sequence[str]
MOST_PRODUCTS = 64  # for one node, such as a grouped convolution; past this it is multiplied out and summed


def contract(
    build: GraphWriter, x: Tensor, x_axes: Labels, matrix: Tensor, matrix_axes: Labels, result: Labels
) -> Tensor:
    """`einsum(x, x_axes, matrix, matrix_axes, result)`. The operands may come in either order."""
    if x.is_constant or (rows.rows_of(x.value) == rows.CLOUD and rows.rows_of(matrix.value) != rows.CLOUD):
        x, x_axes, matrix, matrix_axes = matrix, matrix_axes, x, x_axes
    outputs = [label for label in result if label not in x_axes]
    kept = [label for label in result if label in x_axes] + outputs
    order = kept + [label for label in dict.fromkeys([*x_axes, *matrix_axes]) if label not in result]
    summed = range(len(kept), len(order))
    x, matrix = arranged(x, x_axes, order), arranged(matrix, matrix_axes, order)

    over_channels = not any(settled(tensor, summed).outer[axis] for tensor in (x, matrix) for axis in summed)
    product = None
    if over_channels and rows.rows_of(matrix.value) == rows.CLOUD and not x.is_constant:
        product = _by_matrix(build, settled(x, summed), settled(matrix, summed), len(kept) - len(outputs), len(kept))
    if product is None:
        product = squeezed(reduced(build, build.apply("Mul", x, matrix), summed, "sum"), summed)
    return transposed(product, [kept.index(label) for label in result])


def arranged(tensor: Tensor, labels: Labels, order: Labels) -> Tensor:
    if len(set(labels)) != tensor.ndim or len(labels) != tensor.ndim:
        raise Unsupported(f"an operand of shape {tensor.shape} does not have the axes {', '.join(labels)}")
    tensor = transposed(tensor, [labels.index(label) for label in order if label in labels])
    return unsqueezed(tensor, [axis for axis, label in enumerate(order) if label not in labels])


def _by_matrix(build: GraphWriter, x: Tensor, matrix: Tensor, first_output: int, first_summed: int) -> Tensor | None:
    """One Dense or Transform for each vector that a row of x holds, which is usually one."""
    outer, (x, matrix) = aligned([x, matrix])
    if x.channels.shape[first_summed:] != matrix.channels.shape[first_summed:]:
        raise Unsupported(f"it multiplies {x.shape[first_summed:]} channels by {matrix.shape[first_summed:]} weights")
    shape = np.broadcast_shapes(x.channels.shape, matrix.channels.shape)
    vectors, inputs = math.prod(shape[:first_output]), math.prod(shape[first_summed:])
    if vectors > MOST_PRODUCTS:
        return None
    x_channels = np.broadcast_to(x.channels, shape[:first_output] + x.channels.shape[first_output:])
    entries = np.broadcast_to(matrix.channels, shape).reshape(vectors, -1, inputs).transpose(0, 2, 1)
    build.begin_layer()
    pairs = zip(x_channels.reshape(vectors, inputs), entries, strict=True)
    products = [_product(build, build.take(x.value, vector), matrix.value, block) for vector, block in pairs]
    return Tensor(build.join(products), outer[:first_summed], numbered(shape[:first_summed]))


def _product(build: GraphWriter, x: ir.Value, matrix: ir.Value, entries: np.ndarray) -> ir.Value:
    shape, outputs = rows.rows_of(x), entries.shape[1]
    if (weights := rows.constant_of(matrix)) is None:
        return build.emit("Transform", [x, build.take(matrix, entries)], shape, outputs)
    if not np.isfinite(weights).all():
        raise Unsupported("its weights are not all finite")
    if (scaled := _signs_and_row_scale(build, x)) is not None:
        signs, scale = scaled
        return build.signs.elementwise("Mul", [_product(build, signs, matrix, entries), scale])
    return build.emit("Dense", [x], shape, outputs, weights=np.ascontiguousarray(weights[entries]))


def _signs_and_row_scale(build: GraphWriter, x: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """XNOR-Net multiplies each row's signs by one number. (a s) W = a (s W) leaves a product that can be packed."""
    node = x.producer()
    if node is None or node.op_type != "Mul":
        return None
    for signs, scale in permutations(value for value in node.inputs if value is not None):
        is_row_scale = rows.channels_of(scale) == 1 and scale.const_value is None
        if is_row_scale and signs.shape == x.shape and build.signs.is_sign(signs):
            return signs, scale
    return None


def _stack_labels(count: int) -> list[str]:
    """Names for leading axes that broadcast, which line up from the right."""
    return [f"stack{place}" for place in range(count, 0, -1)]


@handles("Gemm")
def gemm(build: GraphWriter, call: OnnxCall) -> Operand:
    left_axes, right_axes = "km" if call.attribute("transA", 0) else "mk", "nk" if call.attribute("transB", 0) else "kn"
    result = contract(build, call.tensor(0), left_axes, call.tensor(1), right_axes, "mn")
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    result = result if alpha == 1 else build.apply("Mul", result, alpha)
    if call.given(2) is None:
        return result
    return build.apply("Add", result, call.tensor(2) if beta == 1 else build.apply("Mul", call.tensor(2), beta))


@handles("Conv")
def conv(build: GraphWriter, call: OnnxCall) -> Operand:
    x, weights, groups = call.tensor(0), call.tensor(1), call.attribute("group", 1)
    outputs, inputs, *window = weights.shape
    if x.shape[1] != groups * inputs:
        raise Unsupported(f"it has weights for {groups * inputs} channels, but its input has shape {x.shape}")
    spanned = spanned_axes(call, x, window)
    places = [f"place{axis}" for axis in range(2, x.ndim)]
    # Its own axes are named like the input's, and so broadcast along those that the window does not span.
    kept = [place for axis, place in enumerate(places, 2) if axis not in spanned or x.shape[axis] == 1]
    product = contract(
        build,
        reshaped(x, [x.shape[0], groups, inputs, *x.shape[2:]]),
        ["batch", "group", "input", *places],
        reshaped(weights, [groups, outputs // groups, inputs, *window]),
        ["group", "output", "input", *places],
        ["batch", "group", "output", *kept],
    )
    sizes = [1 if axis in spanned else size for axis, size in enumerate(x.shape[2:], 2)]
    result = reshaped(product, [x.shape[0], outputs, *sizes])
    return result if call.given(2) is None else build.apply("Add", result, per_channel(call.tensor(2), result))


@handles("CumSum")
def cumulative_sum(build: GraphWriter, call: OnnxCall) -> Operand:
    axis = call.known(1, "axis").item() % call.tensor().ndim
    x = along_channels(call.tensor(), axis, "accumulates")
    terms = np.triu(np.ones((x.shape[axis], x.shape[axis]), np.float32), call.attribute("exclusive", 0))
    labels = [f"axis{place}" for place in range(x.ndim)]
    result = [*labels[:axis], "total", *labels[axis + 1 :]]
    return contract(
        build, x, labels, lift(terms.T if call.attribute("reverse", 0) else terms), [labels[axis], "total"], result
    )


@handles("MatMul", "Einsum")
def product_of_two(build: GraphWriter, call: OnnxCall) -> Operand:
    left_axes, right_axes, result = axis_labels(call)
    return contract(build, call.tensor(0), left_axes, call.tensor(1), right_axes, result)


def axis_labels(call: OnnxCall) -> tuple[Labels, Labels, Labels]:
    """Names for the axes of both operands and of the result."""
    if call.node.op_type == "Einsum":
        return _equation_labels(call)
    left, right = call.tensors()
    row, column = ["row"][: left.ndim - 1], ["column"][: right.ndim - 1]
    left_axes, right_axes = [*_stack_labels(left.ndim - 2), *row, "k"], [*_stack_labels(right.ndim - 2), "k", *column]
    return left_axes, right_axes, [*_stack_labels(max(left.ndim, right.ndim) - 2), *row, *column]


def _equation_labels(call: OnnxCall) -> tuple[Labels, Labels, Labels]:
    terms, arrow, wanted = call.attribute("equation").replace(" ", "").partition("->")
    if len(call.inputs) != 2:
        raise Unsupported("only equations with two operands are supported")
    if not arrow:
        wanted = "..." + "".join(sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1))

    def labels(term: str, stacked: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *_stack_labels(stacked if dots else 0), *after]

    (left, right), (left_term, right_term) = call.tensors(), terms.split(",")
    stacked = [x.ndim - len(term.replace("...", "")) for x, term in ((left, left_term), (right, right_term))]
    return labels(left_term, stacked[0]), labels(right_term, stacked[1]), labels(wanted, max(stacked))
