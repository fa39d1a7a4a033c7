"""TetraSphere (Melnyk et al., CVPR 2024): classes and parts, unchanged by rotations and reflections about the origin.

The float form is the published network. A sign does not commute with a rotation, so the 1-bit form takes its inner
products first, and gives them to ordinary 1-bit units.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from poem_models.geometry import full_precision
from poem_models.layers import BatchNorm, Folding, Linear, Unit, concatenate
from poem_models.networks import invariants
from poem_models.networks.base import Head, Network, Spec
from poem_models.networks.neighbourhoods import MaxAndMean, Thinning, thinned
from poem_models.networks.options import Scale, require_counts, scaling
from poem_models.networks.vector_neurons import (
    SLOPE,
    LearnedFrame,
    VectorEdges,
    Vectors,
    VectorUnit,
    inner_products,
    join,
)
from poem_runtime.errors import PoemError


class TetraTransform(Folding):
    """Lifts points to four dimensions by a learned sphere (s, s4, g); each cloud votes for one of several spheres.

    The paper's bank of four spherical neurons equals, up to a fixed orthogonal map that no later layer can see,

        y = (2 / sqrt(3) * |s| * x, -2 * s4 - g * |x|^2).
    """

    earlier: Tensor

    def __init__(self, spheres: int) -> None:
        super().__init__()
        self.spheres = nn.Parameter(torch.empty(spheres, 5).uniform_(-(5**-0.5), 5**-0.5))
        self.register_buffer("earlier", torch.ones(spheres, spheres).triu(1), persistent=False)

    def derive(self) -> dict[str, Tensor]:
        stretch = 2 / math.sqrt(3) * self.spheres[:, :3].norm(dim=1)
        level, bend = -2 * self.spheres[:, 3], -self.spheres[:, 4]
        return {"stretch": stretch, "level": level, "bend": bend, "table": torch.stack([stretch, level, bend], dim=1)}

    def forward(self, xyz: Tensor) -> Tensor:
        """(batch, points, 3) to (batch, points, 4)."""
        squares, table = (xyz * xyz).sum(2, keepdim=True), self.constants()["table"]
        chosen = self.vote(squares) @ table if len(table) > 1 else table[None]
        return concatenate([xyz * chosen[..., :1], chosen[..., 1:2] + squares * chosen[..., 2:]])

    @torch.no_grad()
    def vote(self, squares: Tensor) -> Tensor:
        """One-hot (batch, 1, spheres): the sphere that gives the longest y at the most points, from their |x|^2."""
        sphere = self.constants()
        radial = sphere["level"] + squares * sphere["bend"]
        lengths = squares * sphere["stretch"] * sphere["stretch"] + radial * radial
        return self._first_maximum(self._first_maximum(lengths).sum(1, keepdim=True))

    def _first_maximum(self, x: Tensor) -> Tensor:
        maxima = (x >= x.amax(2, keepdim=True)).to(x.dtype)
        return maxima * (maxima @ self.earlier < 0.5).to(x.dtype)


class _Invariant(Thinning):
    centred = True

    def __init__(self, spec: Spec, spheres: int, neighbours: int) -> None:
        super().__init__(spec)
        self.neighbours = neighbours
        self.lift = TetraTransform(spheres)


class Published(_Invariant):
    """The lift, a DGCNN of vector neurons, inner products with a learned frame, and a real head."""

    def __init__(self, spec: Spec, spheres: int, neighbours: int, scale: Scale) -> None:
        super().__init__(spec, spheres, neighbours)
        classify = spec.task == "classify"
        first, third, fourth, fused, given, wide, middle, narrow = scale(21, 42, 85, 341, 64, 512, 256, 128)
        if classify:
            stages = [VectorEdges(*widths) for widths in pairwise((1, first, first, third, fourth))]
        else:
            stages = [VectorEdges(1, first, units=2), VectorEdges(first, first, units=2), VectorEdges(first, first)]
        self.edges = nn.ModuleList(stages)
        self.fuse = VectorUnit(2 * first + third + fourth if classify else 3 * first, fused, shared=True)
        self.frame = LearnedFrame(2 * fused)
        if spec.categories:
            self.category = nn.Sequential(*_leaky_unit(spec.categories, given))
        if classify:
            head = [*_leaky_unit(12 * fused, wide, 0.5, bias=True), *_leaky_unit(wide, middle, 0.5, bias=True)]
        else:
            joined = 6 * fused + 9 * first + (given if spec.categories else 0)
            head = [*_leaky_unit(joined, middle, 0.5), *_leaky_unit(middle, middle, 0.5), *_leaky_unit(middle, narrow)]
        self.first, self.rest = head[0], nn.Sequential(*head[1:])
        self.logits = Linear(middle if classify else narrow, spec.classes, bias=classify)

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        # Half precision would cost the invariance, and overflow where a direction is nearly zero.
        with full_precision(points):
            lifted = self.lift(self.first_rows(points))
            vectors: Vectors = [lifted[..., axis : axis + 1] for axis in range(4)]
            neighbours = thinned(self.neighbours, self.fraction ** (2 / 3))
            local = join(*[vectors := stage(vectors, neighbours) for stage in self.edges])
            fused = self.fuse(local)
            fused = join(fused, [x.mean(1, keepdim=True) for x in fused])
            frame = self.frame(fused)
            scalars = inner_products(fused, frame)
            if self.spec.task == "classify":
                parts = [scalars.amax(1), scalars.mean(1)]
            else:
                parts = [scalars.amax(1)[:, None], inner_products(local, frame)]
        if self.spec.categories:
            parts.append(self.category(self.one_hot(category).to(points.dtype)))
        return self.logits(self.rest(self.first(*parts)))


class OneBit(_Invariant):
    """1-bit units on the invariants of each point: two of its lift, the rest from `invariants.point_invariants`."""

    def __init__(self, spec: Spec, spheres: int, neighbours: int, scale: Scale) -> None:
        super().__init__(spec, spheres, neighbours)
        own, local, cloud = scale(128, 256, 1024)
        self.standardise = BatchNorm(2 + invariants.COUNT)
        self.embed = Unit(2 + invariants.COUNT, own, binary=False)
        self.local = Unit(own, local, binary=True)
        self.cloud = MaxAndMean(local, cloud, binary=True)
        joined = 2 * cloud + own + local + spec.categories
        widths = (2 * cloud, *scale(512, 256)) if spec.task == "classify" else (joined, *scale(256, 256, 128))
        self.head = Head(*widths, classes=spec.classes, binary=True)

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        with full_precision(points):
            lifted = self.lift(points)
            centre, lifted = lifted.mean(1, keepdim=True), self.first_rows(lifted)
            parts = [(lifted * other).sum(2, keepdim=True) for other in (lifted, centre)]
            parts.append(invariants.point_invariants(points, self.first_rows(points), self.neighbours))
        embedded = self.embed(self.standardise(concatenate(parts)))
        local = self.local(embedded)
        if self.spec.task == "classify":
            return self.head(self.cloud(local))
        given = [self.one_hot(category)] if self.spec.categories else []
        return self.head(self.cloud(local)[:, None], *given, embedded, local)


def _leaky_unit(inputs: int, outputs: int, dropout: float = 0.0, *, bias: bool = False) -> list[nn.Module]:
    return [Linear(inputs, outputs, bias=bias), BatchNorm(outputs), nn.LeakyReLU(SLOPE), nn.Dropout(dropout)]


def tetrasphere(spec: Spec, spheres: int = 8, neighbours: int | None = None, width: int = 64) -> Network:
    if spec.channels != 3:
        raise PoemError(f"tetrasphere reads coordinates alone, but the points have {spec.channels} channels")
    if neighbours is None:
        neighbours = 40 if spec.task == "segment" and not spec.binary else 20
    require_counts(spheres=spheres, neighbours=neighbours)
    return (OneBit if spec.binary else Published)(spec, spheres, neighbours, scaling(width))
