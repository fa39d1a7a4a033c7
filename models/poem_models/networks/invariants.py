"""Numbers for each point that no rotation or reflection about the origin changes, from moments of the cloud.

The cloud's second moments give three projectors onto its principal axes, and its third moments give each axis a
direction. Each point, and the plane through its neighbours, is then measured against those. Nothing here sorts
eigenvalues or picks a sign: every step is continuous, so symmetric shapes and tied distances are no special case.

A vector is 3 channels and a matrix 9, row by row. Stacked, they stay ordinary tables that the compiler understands.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from poem_models.geometry import group, nearest
from poem_models.layers import concatenate

COUNT = 23

_SQUARINGS = 4  # a 16th power leaves an axis 3% of the weight of one with 1.25 times its variance
_LEAST_SKEW = 3e-3  # about the sampling noise in the third moment of 1,024 points in the unit ball
_LEAST_VARIANCE = 1e-3  # as a share of the total; it keeps a line's or a point's matrices invertible
# Just short of 1, so that neighbours tied for farthest weigh exactly 0. Among repeated points, their rounding errors
# would otherwise be the whole covariance.
_RIM = 0.999
_TINY = 1e-12
_CELLS = [(row, column) for row in range(3) for column in range(3)]


def point_invariants(xyz: Tensor, rows: Tensor, neighbours: int) -> Tensor:
    """(batch, rows, COUNT) for `rows`, which are some or all of the points `xyz`."""
    spread, _ = _unit_trace(_outer(xyz).mean(1, keepdim=True))
    longest, shortest = _top_projector(spread), _top_projector(_adjugate(spread))
    projectors = concatenate([longest, _identity(xyz) - longest - shortest, shortest])
    skews = _apply(projectors, (xyz * _dot(xyz, xyz)).mean(1, keepdim=True))
    directions = skews / _take((_sums(skews * skews, 3) + _LEAST_SKEW**2).sqrt(), [row for row, _ in _CELLS])

    shift, patch = _neighbourhood(xyz, rows, neighbours)
    patch, variance = _unit_trace(patch)
    adjugate = _adjugate(patch)
    flatness = _trace(adjugate)
    normal = adjugate / flatness  # close to n n' for the patch's normal n
    size = variance.sqrt()
    shift = shift / size
    return concatenate(
        [
            # Where the point is: from the origin, along each axis without and with a sign, and the axes' own lengths.
            _lengths(rows),
            _lengths(_apply(projectors, rows)),
            _apply(directions, rows),
            _sums(projectors * _tile(spread, 3), 9).sqrt(),
            # The patch's shape: its size, how far it is from a line, its thickness, and whether the point is on a rim.
            size,
            flatness,
            _dot(patch, normal).sqrt(),
            _lengths(shift),
            # How the patch lies: its plane's distance from the origin, its normal against each axis, and which way the
            # neighbours lean, against the point and each axis.
            _lengths(_apply(normal, rows)),
            _sums(projectors * _tile(normal, 3), 9),
            _dot(shift, rows),
            _apply(directions, shift),
            _dot(_apply(patch, rows), rows),
        ]
    )


def _neighbourhood(xyz: Tensor, rows: Tensor, neighbours: int) -> tuple[Tensor, Tensor]:
    """The weighted mean and covariance of the offsets to each row's neighbours.

    The weight falls to zero at the farthest neighbour, so it does not matter which of several equally far is chosen.
    """
    offsets = group(xyz, nearest(xyz, rows, neighbours)) - rows[:, :, None]
    squares = _dot(offsets, offsets)
    weights = (_RIM * squares.amax(2)[:, :, None] - squares).relu()
    total = weights.sum(2) + _TINY
    weighted = offsets * weights
    mean = weighted.sum(2) / total
    second = concatenate([(weighted * offsets[..., axis : axis + 1]).sum(2) for axis in range(3)])
    return mean, second / total - _outer(mean)


def _unit_trace(matrix: Tensor) -> tuple[Tensor, Tensor]:
    trace = _trace(matrix) + _TINY
    return matrix / trace + _LEAST_VARIANCE * _identity(matrix), trace


def _top_projector(matrix: Tensor) -> Tensor:
    """A high power of a positive matrix, with trace 1: e e' for its top eigenvector e, or a blend where two compete."""
    matrix = matrix / _trace(matrix)
    left = [3 * row + inner for row, _ in _CELLS for inner in range(3)]
    right = [3 * inner + column for _, column in _CELLS for inner in range(3)]
    for _ in range(_SQUARINGS):
        matrix = _sums(_take(matrix, left) * _take(matrix, right), 3)
    return matrix / _trace(matrix)


def _adjugate(matrix: Tensor) -> Tensor:
    """The inverse of a symmetric matrix times its determinant: the same eigenvectors, in the opposite order."""

    def rolled(down: int, across: int) -> Tensor:
        return _take(matrix, [3 * ((row + down) % 3) + (column + across) % 3 for row, column in _CELLS])

    return rolled(1, 1) * rolled(2, 2) - rolled(1, 2) * rolled(2, 1)


def _apply(matrices: Tensor, vector: Tensor) -> Tensor:
    """The product of each 3 channels of `matrices` with the vector."""
    return _sums(matrices * _tile(vector, matrices.shape[-1] // 3), 3)


def _outer(vector: Tensor) -> Tensor:
    return _take(vector, [row for row, _ in _CELLS]) * _tile(vector, 3)


def _lengths(vectors: Tensor) -> Tensor:
    return _sums(vectors * vectors, 3).sqrt()


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)


def _trace(matrix: Tensor) -> Tensor:
    return _dot(matrix, _identity(matrix))


def _identity(like: Tensor) -> Tensor:
    return torch.tensor([float(row == column) for row, column in _CELLS], dtype=like.dtype, device=like.device)


def _take(x: Tensor, channels: Sequence[int]) -> Tensor:
    return x.index_select(-1, torch.tensor(channels, device=x.device))


def _tile(x: Tensor, times: int) -> Tensor:
    return _take(x, list(range(x.shape[-1])) * times)


def _sums(x: Tensor, run: int) -> Tensor:
    """The sum of each run of channels."""
    channels = range(x.shape[-1])
    if len(channels) == run:
        return x.sum(-1, keepdim=True)
    matrix = [[float(channel // run == total) for total in range(len(channels) // run)] for channel in channels]
    return x @ torch.tensor(matrix, dtype=x.dtype, device=x.device)
