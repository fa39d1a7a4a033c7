"""What the compiler records about a network's layers, kernels and memory. Stored in the artifact's manifest."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """A count that depends on the cloud's size: `fixed + per_point * n + per_pair * n * n`."""

    fixed: int = 0
    per_point: int = 0
    per_pair: int = 0

    def at(self, points: int) -> int:
        return self.fixed + (self.per_point + self.per_pair * points) * points


@dataclass(frozen=True)
class Layer:
    """A product or a geometry step as the network defines it, before any shortcut."""

    name: str
    kind: str  # "product" (constant weights), "transform" (a T-Net's matrix) or "geometry"
    inputs: int
    outputs: int
    packed: bool
    reason: str  # why a layer that looks binary runs in float; otherwise empty
    multiply_adds: Work  # 1-bit operations if packed, otherwise real ones
    weights: int  # entries of the weight matrix; one bit each if packed
    other_parameters: int  # real biases, scales, batch-norm terms and slopes that belong to the layer


@dataclass(frozen=True)
class Tap:
    """Where a kernel's packed signs stand in the ONNX graph, so that they can be compared with it."""

    tensor: str  # the ONNX tensor of signs
    first_channel: int
    channels: int
    row_bytes: int  # channel c of a row is bit c % 8 of byte c // 8; a set bit means +1
    index: str  # if set, the kernel has a row per point where `tensor` has one per entry of this index tensor
    zero_is_positive: bool  # which plane this is, where a three-valued sign needs two
    exact: bool  # decided from integer counts alone, so rounding cannot flip it


@dataclass(frozen=True)
class Kernel:
    """One step of the compiled program. Its position in the list is the number that probes receive."""

    name: str  # the operator, such as "bit_product_threshold"
    layer: str  # the `Layer.name` that its time counts towards
    weight_bytes: int
    threshold_bytes: int  # thresholds and other per-channel constants
    tap: Tap | None = None


@dataclass(frozen=True)
class Arena:
    """The planned working memory. Every figure but `tile` is in bytes and a multiple of 64."""

    tile: int  # points in a tile
    shared: int
    shared_per_tile: int
    private: int  # for each thread
    private_per_tile: int

    def size(self, points: int, threads: int) -> int:
        tiles = -(-points // self.tile)
        return self.shared + self.shared_per_tile * tiles + threads * (self.private + self.private_per_tile * tiles)
