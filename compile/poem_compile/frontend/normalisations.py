"""Handlers for the normalisations that take their statistics from the cloud itself."""

from collections.abc import Iterable
from dataclasses import dataclass

from poem_compile.frontend.arithmetic import per_channel
from poem_compile.frontend.calls import OnnxCall, handles, idiom
from poem_compile.frontend.movement import target_shape
from poem_compile.frontend.reductions import norm, reduced
from poem_compile.frontend.tensors import Factor, Operand, Size, Tensor, meaning_of, numbered, regrouped, reshaped
from poem_compile.frontend.windows import split_points
from poem_compile.frontend.writer import GraphWriter


@handles("Softmax", "LogSoftmax")
def softmax(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    axes = [call.attribute("axis", -1)] if call.opset >= 13 else range(call.attribute("axis", 1) % x.ndim, x.ndim)
    shifted = build.apply("Sub", x, reduced(build, x, axes, "max"))
    powers = build.apply("Exp", shifted)
    total = reduced(build, powers, axes, "sum")
    if call.node.op_type == "Softmax":
        return build.apply("Div", powers, total)
    return build.apply("Sub", shifted, build.apply("Log", total))


@handles("LpNormalization")
def lp_normalization(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    length = norm(build, x, [call.attribute("axis", -1)], f"L{call.attribute('p', 2)}")
    return build.apply("Div", x, build.apply("Where", build.apply("Equal", length, 0.0), 1.0, length))


def _standardised(build: GraphWriter, call: OnnxCall, x: Tensor, axes: Iterable[int]) -> Tensor:
    if call.node.op_type != "RMSNormalization":
        x = build.apply("Sub", x, reduced(build, x, axes, "mean"))
    variance = reduced(build, build.apply("Mul", x, x), axes, "mean")
    deviation = build.apply("Sqrt", build.apply("Add", variance, call.attribute("epsilon", 1e-5)))
    return build.apply("Div", x, deviation)


def _scaled(build: GraphWriter, call: OnnxCall, x: Tensor) -> Tensor:
    """x times the node's scale, plus its bias. A layer's parameters line up with the last axes, others with axis 1."""
    for position, op in enumerate(("Mul", "Add"), 1):
        if call.given(position) is not None:
            parameter, last = call.tensor(position), call.node.op_type in ("LayerNormalization", "RMSNormalization")
            x = build.apply(op, x, parameter if last else per_channel(parameter, x))
    return x


@handles("LayerNormalization", "RMSNormalization", "InstanceNormalization")
def standardise(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    first = 2 if call.node.op_type == "InstanceNormalization" else call.attribute("axis", -1) % x.ndim
    return _scaled(build, call, _standardised(build, call, x, range(first, x.ndim)))


def _in_groups(x: Tensor, groups: int) -> list[Size]:
    return [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]]


@handles("GroupNormalization")
def group_normalization(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    grouped = reshaped(x, _in_groups(x, call.attribute("num_groups")))
    grouped = _standardised(build, call, grouped, range(2, grouped.ndim))
    if call.opset < 21:  # the parameters were one for each group
        return reshaped(_scaled(build, call, grouped), x.shape)
    return _scaled(build, call, reshaped(grouped, x.shape))


@dataclass(frozen=True)
class Mixed:
    """A reshape of `source` that mixes points with channels, as exporters put around a group normalisation."""

    source: Tensor


def _mixed(build: GraphWriter, source: Tensor, shape: Iterable[Size]) -> Tensor:
    outer = tuple((Factor("repeat", size),) for size in shape)
    return Tensor(build.deferred(Mixed(source), movable=False), outer, numbered([1] * len(outer)))


@idiom("Reshape")
def mix_and_unmix(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    x, shape = call.tensor(), target_shape(call)
    mixed = meaning_of(x, Mixed)
    if mixed is not None:
        return regrouped(mixed.source, shape) or _mixed(build, mixed.source, shape)
    return split_points(build, x, tuple(shape)) or _mixed(build, x, shape)


@idiom("InstanceNormalization")
def normalise_groups(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    x = call.tensor()
    mixed = meaning_of(x, Mixed)
    if mixed is None or mixed.source.is_deferred or mixed.source.ndim < 2 or mixed.source.shape[0] != x.shape[0]:
        return None
    grouped = reshaped(mixed.source, _in_groups(mixed.source, x.shape[1]))
    return _mixed(build, _scaled(build, call, _standardised(build, call, grouped, range(2, grouped.ndim))), x.shape)
