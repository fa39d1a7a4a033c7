"""A record for each operator that means the same on every device. `cpu.operators` has the CPU's own."""

from poem_compile.ir.operators.base import Operator
from poem_compile.ir.operators.bits import BitProduct, Bits, CountThreshold, Origin, Real, Threshold
from poem_compile.ir.operators.geometry import BallQuery, DistanceField, FarthestPoints, Nearest, PatchProduct, Search
from poem_compile.ir.operators.movement import Concat, Copy, Group, Load, LoadCategory, Store, Take
from poem_compile.ir.operators.reals import Across, Dense, Elementwise, Pool, Sign, Transform
from poem_compile.ir.operators.voxels import CellPool, Cells, GridNeighbours, LocalShape

__all__ = [
    "Across",
    "BallQuery",
    "BitProduct",
    "Bits",
    "CellPool",
    "Cells",
    "Concat",
    "Copy",
    "CountThreshold",
    "Dense",
    "DistanceField",
    "Elementwise",
    "FarthestPoints",
    "GridNeighbours",
    "Group",
    "Load",
    "LoadCategory",
    "LocalShape",
    "Nearest",
    "Operator",
    "Origin",
    "PatchProduct",
    "Pool",
    "Real",
    "Search",
    "Sign",
    "Store",
    "Take",
    "Threshold",
    "Transform",
]
