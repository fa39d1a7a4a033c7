"""The block of weights, thresholds and tables that every schedule's code reads."""

from collections import Counter
from collections.abc import Callable, Hashable

import onnx_ir as ir
from numpy.typing import NDArray

from poem_kernels.builder import CACHE_LINE
from poem_kernels.products.mismatches import lookup_tables


class Constants:
    def __init__(self) -> None:
        self._block = bytearray(lookup_tables())
        self._offsets: dict[tuple[ir.Node, Hashable], int] = {}
        self.weight_bytes: Counter[ir.Node] = Counter()
        self.threshold_bytes: Counter[ir.Node] = Counter()

    def offset(self, node: ir.Node, name: Hashable, contents: Callable[[], NDArray]) -> int:
        """Where a node's array lies. It is made and stored the first time that any schedule asks."""
        if (node, name) not in self._offsets:
            data = contents().tobytes()
            # Kernels read whole vectors, and rely on zeros in the rest of an array's last cache line.
            data += bytes(-len(data) % CACHE_LINE)
            self._offsets[node, name] = len(self._block)
            self._block += data
            (self.weight_bytes if name == "weights" else self.threshold_bytes)[node] += len(data)
        return self._offsets[node, name]

    def finished(self) -> bytes:
        return bytes(self._block) + bytes(CACHE_LINE)
