"""The sizes of the pieces in which kernels work. `bench/tune.py` searches them."""

from dataclasses import dataclass
from typing import Literal

# Every register tile's height divides ROW_GRANULE, and a kernel may write up to the next multiple of it.
ROW_GRANULE = 12


@dataclass(frozen=True)
class Tiling:
    """The sizes on which a program's memory depends. The schedules of one artifact share an arena, and so these."""

    # Rows that pass through a stage's kernels together: enough to repay a 1-bit product's tables.
    rows: int = 192
    # Edges for each trip of an edge loop: enough to repay those tables too, while their counts stay in L2.
    edges: int = 1024
    # Edges whose results are kept before their cache starts afresh. PointNet++ is 2% slower with 3,072.
    kept_results: int = 8192
    # The fewest 1-bit multiply-adds an edge for which results are kept. Looking one up costs about 2,500 on AVX2.
    least_kept_work: int = 8192
    # With points in the lanes, a pooled channel finishes only at the end of a block, so a wider one wastes work.
    block_points: int = 128
    # With channels in the lanes, fewer rows wait for the next tile, since dropping channels costs as much as a few do.
    least_rows: int = 96
    # Most channels that finish do so early. A slice's first run is this long, and each later one as all before it.
    first_rows: int = 24
    strip_vectors: int = 2  # of channels, for each pass over such a run

    def __post_init__(self) -> None:
        # Half a tile is whole granules, and whole tiles of two bytes a row are whole cache lines.
        assert self.rows % (8 * ROW_GRANULE) == 0 and self.kept_results >= self.edges + ROW_GRANULE


@dataclass(frozen=True)
class BitTile:
    """The 1-bit product's inner loop and its register tile. `poem_kernels.products.counters` has the loops."""

    method: Literal["popcount", "pairs", "lookup"]
    rows: int
    vectors: int
    instruction: str = ""  # LLVM's name for the byte shuffle that a lookup uses


@dataclass(frozen=True)
class Tabulation:
    """When and how a 1-bit product first tabulates its lanes' distances, as `products.four_russians` does."""

    vectors: int
    words: int  # in a pass, whose counts must fit a byte
    least_rows: int  # that repay filling the tables
    key_bits: int = 5
