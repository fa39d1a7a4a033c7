"""What a handler is given for an ONNX node, and the tables that handlers and idioms enter themselves in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.frontend.tensors import Operand, Size, Tensor, Unsupported, lift, simplified
from poem_compile.frontend.writer import GraphWriter


@dataclass(frozen=True)
class OnnxCall:
    """A node with its imported inputs: tensors, or arrays where they are known. Arrays of sizes may hold symbols."""

    node: ir.Node
    inputs: Sequence[Tensor | NDArray[Any] | None]
    opset: int
    result_type: ir.DataType  # of the first output

    def given(self, position: int) -> Tensor | NDArray[Any] | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def tensor(self, position: int = 0) -> Tensor:
        found = self.given(position)
        if found is None:
            raise Unsupported(f"its input {position} is missing")
        return lift(found)

    def tensors(self) -> list[Tensor]:
        return [self.tensor(position) for position in range(len(self.inputs))]

    def known(self, position: int, what: str) -> NDArray[Any]:
        found = self.given(position)
        if not isinstance(found, np.ndarray):
            raise Unsupported(f"its {what} must be constant")
        return found

    def sizes(self, position: int, name: str) -> list[Size]:
        """A list that is an input in some opsets and an attribute in others. Empty if it is absent."""
        if self.given(position) is None:
            return list(self.attribute(name, ()))
        return [simplified(size) for size in self.known(position, name).reshape(-1)]

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        if found is None and default is None:
            raise Unsupported(f"its attribute {name!r} is missing")
        if found is None:
            return default
        return found.as_tensor().numpy() if found.type == ir.AttributeType.TENSOR else found.value


Handler = Callable[[GraphWriter, OnnxCall], Operand | list[Tensor]]
HANDLERS: dict[tuple[str, str], Handler] = {}


def handles(*ops: str, domains: Sequence[str] = ("",)) -> Callable[[Handler], Handler]:
    def enter(handler: Handler) -> Handler:
        HANDLERS.update({(domain, op): handler for domain in domains for op in ops})
        return handler

    return enter


Idiom = Callable[[GraphWriter, OnnxCall], Tensor | list[Tensor] | None]
IDIOMS: dict[str, list[Idiom]] = {}


def idiom(*ops: str) -> Callable[[Idiom], Idiom]:
    """An idiom is tried where a node's handler refuses it or an input is deferred. It gives None if it does not fit."""

    def enter(function: Idiom) -> Idiom:
        for op in ops:
            IDIOMS.setdefault(op, []).append(function)
        return function

    return enter
