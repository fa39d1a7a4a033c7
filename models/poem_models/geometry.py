"""Sampling, neighbour search and grouping, for use in any network. Tensors are (batch, points, channels).

Each function exports as one ONNX node and compiles to a kernel, and all three follow the same rules: ties go to the
lowest index, and a search that finds too few points repeats its first. Float32 tensors on a CPU run through the
artifact's own kernels where TVM is installed; all else uses plain PyTorch.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

import poem_kernels
from poem_models.eager import support
from poem_models.geometry_onnx import DOMAIN, EXACT_CHANNELS, VERSION, WEIGHT_FLOOR
from poem_runtime.errors import PoemError

# The plain PyTorch searches hold at most this many distances at once.
_DISTANCES_AT_ONCE = 1 << 25
# From this few, a dense product trains quicker than gathering three rows for each point and scattering them back.
_FEW_COARSE_POINTS = 256


@torch.no_grad()
def farthest_points(xyz: Tensor, count: int, among: int | None = None) -> Tensor:
    """Indices (batch, count) of points picked one by one, each as far as possible from those before it.

    The first is the point farthest from the origin, so the picks do not depend on the order of the points. Once every
    distinct point is taken, index 0 repeats. With `among`, only that many of the first points can be picked: in a
    shuffled cloud, a few for each pick cover the shape nearly as well as all.
    """
    _check("farthest_points", xyz, channels=3, count=count if among is None else min(count, among))
    if torch.onnx.is_in_onnx_export():
        if among is None:
            return onnx_node("FarthestPoints", [xyz], (xyz.shape[0], count), torch.int64, count=count)
        return onnx_node("FarthestOfFirst", [xyz], (xyz.shape[0], count), torch.int64, count=count, among=among)
    xyz = xyz[:, :among]
    if _compiled(xyz):
        return _through("farthest_points", [xyz], count).long()
    picks = [_squared_distances(xyz, torch.zeros_like(xyz[:, :1])).argmax(dim=2)]
    gaps = torch.full_like(xyz[:, None, :, 0], torch.inf)
    for _ in range(count - 1):
        gaps = torch.minimum(gaps, _squared_distances(xyz, group(xyz, picks[-1])))
        picks.append(gaps.argmax(dim=2))
    return torch.cat(picks, dim=1)


@torch.no_grad()
def ball_query(xyz: Tensor, centres: Tensor, radius: float, count: int) -> Tensor:
    """Indices (batch, centres, count) of the first points, by index, within `radius` of each centre.

    The boundary is inside. A short list is padded with its first point, and an empty ball takes the nearest point.
    """
    _check("ball_query", xyz, centres, channels=3, count=count)
    if not radius >= 0:
        raise PoemError(f"ball_query needs a radius of 0 or more, found {radius}")
    if torch.onnx.is_in_onnx_export():
        shape = (*centres.shape[:2], count)
        return onnx_node("BallQuery", [xyz, centres], shape, torch.int64, radius=float(radius), count=count)
    if _compiled(xyz, centres):
        return _through("ball_query", [xyz, centres], radius, count).long()
    points = xyz.shape[1]

    def first_inside(distances: Tensor) -> Tensor:
        inside = distances <= distances.new_tensor(radius).square()
        ranks = torch.where(inside, torch.arange(points, device=xyz.device), points)
        hits = _pad_with_first(ranks.topk(min(count, points), largest=False).values, count)
        first = torch.where(hits[..., :1] < points, hits[..., :1], distances.argmin(dim=2, keepdim=True))
        return torch.where(hits < points, hits, first)

    return _search(xyz, centres, first_inside)


@torch.no_grad()
def nearest(reference: Tensor, queries: Tensor, count: int, hamming: bool = False) -> Tensor:
    """Indices (batch, queries, count) of each query's nearest reference points, nearest first.

    With `hamming`, the distance is the number of channels in which one value is above zero and the other is not.
    With fewer than `count` reference points, the list is padded with the nearest.
    """
    _check("nearest", reference, queries, count=count)
    exporting = torch.onnx.is_in_onnx_export()
    if not exporting and _compiled(reference, queries):
        return _through("nearest", [reference, queries], count, hamming).long()
    if hamming:
        signs = _signs(reference)
        reference, queries = signs, signs if queries is reference else _signs(queries)
    if exporting:
        return onnx_node("Nearest", [reference, queries], (*queries.shape[:2], count), torch.int64, count=count)
    return _search(reference, queries, lambda d: _pad_with_first(d.argsort(dim=2, stable=True)[..., :count], count))


def group(features: Tensor, index: Tensor) -> Tensor:
    """The rows of each cloud's features that the index selects: (batch, S, channels) or (batch, S, k, channels)."""
    check_index("group", features, index, (2, 3))
    batch, points, channels = features.shape
    if torch.onnx.is_in_onnx_export():
        return onnx_node("Group", [features, index], (*index.shape, channels), features.dtype)
    # Whole rows copied from one flat table are several times faster than `gather`, in both directions.
    rows = index.flatten(1) + points * torch.arange(batch, device=index.device)[:, None]
    return features.reshape(-1, channels).index_select(0, rows.flatten()).view(*index.shape, channels)


def neighbour_max(features: Tensor, index: Tensor) -> Tensor:
    """`group(features, index).amax(2)`, which on a CPU trains without holding a row for each neighbour."""
    check_index("neighbour_max", features, index, (3,))
    fits = features.shape[2] % support.WIDTH_GRANULE == 0 and 0 < index.shape[2] <= support.MOST_NEIGHBOURS
    if not (fits and index.is_cpu and support.takes(features)):
        return group(features, index).amax(2)
    from poem_models.eager.steps import NeighbourMax

    table = features.flatten(0, 1).contiguous()
    return NeighbourMax.apply(table, index.long().contiguous()).unflatten(0, index.shape[:2])


def patch_offsets(xyz: Tensor, centres: Tensor, index: Tensor) -> Tensor:
    """(batch, S, k, 4): each neighbour's offset d from its centre, and then |d|^2.

    The maximum of w . d - |d|^2 over a patch tells how near its nearest point is to the place w / 2, so one pooled real
    layer on these four numbers can read a patch's shape.
    """
    _check("patch_offsets", xyz, centres, channels=3)
    check_index("patch_offsets", xyz, index, (3,))
    fixed = not (xyz.requires_grad or centres.requires_grad) and index.is_cpu
    if fixed and support.takes(xyz, centres) and index.shape[:2] == centres.shape[:2]:
        from poem_models.eager.maxima import offsets

        return offsets(xyz.contiguous(), centres.contiguous(), index.long().contiguous())
    steps = group(xyz, index) - centres[:, :, None]
    return torch.cat([steps, (steps * steps).sum(3, keepdim=True)], 3)


def interpolate(fine_xyz: Tensor, coarse_xyz: Tensor, coarse_features: Tensor) -> Tensor:
    """Features at the fine points: the mean of the three nearest coarse ones, weighted by 1 / (distance^2 + 1e-8)."""
    _check("interpolate", coarse_xyz, fine_xyz, channels=3)
    if torch.onnx.is_in_onnx_export():
        shape = (*fine_xyz.shape[:2], coarse_features.shape[2])
        return onnx_node("Interpolate", [fine_xyz, coarse_xyz, coarse_features], shape, coarse_features.dtype)
    index = nearest(coarse_xyz, fine_xyz, 3)
    offsets = group(coarse_xyz, index) - fine_xyz[:, :, None]
    weights = 1 / (offsets.square().sum(dim=3, keepdim=True) + WEIGHT_FLOOR)
    shares = weights / weights.sum(dim=2, keepdim=True)
    if coarse_features.requires_grad and torch.is_grad_enabled() and coarse_xyz.shape[1] <= _FEW_COARSE_POINTS:
        mixing = shares.new_zeros(*index.shape[:2], coarse_xyz.shape[1]).scatter_add_(2, index, shares[..., 0])
        return mixing @ coarse_features
    return (group(coarse_features, index) * shares).sum(dim=2)


def mean_pool(features: Tensor) -> Tensor:
    """The mean over the neighbours of (batch, S, k, channels), or over the points of (batch, points, channels)."""
    return features.mean(dim=-2)


@torch.no_grad()
def distance_field(xyz: Tensor, offsets: Tensor, count: int | None = None) -> Tensor:
    """Distances (batch, points, m) to the cloud from each point plus each of m constant offsets (m, 3).

    With `count`, only that many of the first points get a row. All points still belong to the cloud.
    """
    _check("distance_field", xyz, channels=3, count=1 if count is None else count)
    if offsets.dim() != 2 or offsets.shape[1] != 3:
        raise PoemError(f"distance_field needs offsets of shape (m, 3), found {tuple(offsets.shape)}")
    if torch.onnx.is_in_onnx_export():
        field = onnx_node("DistanceField", [xyz, offsets], (*xyz.shape[:2], len(offsets)), xyz.dtype)
        return field if count is None else field[:, :count]
    centres = xyz[:, :count]
    if _compiled(xyz, offsets):
        return _through("distance_field", [xyz, offsets], centres.shape[1])
    places = (centres[:, :, None] + offsets).flatten(1, 2)
    return _search(xyz, places, lambda distances: distances.amin(dim=2)).sqrt().view(*centres.shape[:2], -1)


def full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """Suspends mixed precision on the tensor's device. Where it is already off, an exporter sees no trace of this."""
    device = like.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def _check(name: str, cloud: Tensor, *others: Tensor, channels: int | None = None, count: int = 1) -> None:
    for tensor in (cloud, *others):
        if tensor.dim() != 3 or tensor.shape[2] != (channels or cloud.shape[2]):
            wanted = channels or (cloud.shape[2] if cloud.dim() == 3 else "channels")
            raise PoemError(f"{name} needs tensors of shape (batch, points, {wanted}), found {tuple(tensor.shape)}")
        if tensor.shape[0] != cloud.shape[0]:
            raise PoemError(f"{name} was given batches of {cloud.shape[0]} and of {tensor.shape[0]} clouds")
    if cloud.shape[1] == 0:
        raise PoemError(f"{name} needs at least one point in each cloud")
    if count < 1:
        raise PoemError(f"{name} needs a count of 1 or more, found {count}")


def check_index(name: str, features: Tensor, index: Tensor, axes: tuple[int, ...]) -> None:
    _check(name, features)
    if index.dim() not in axes:
        shapes = " or ".join(("(batch, S)", "(batch, S, k)")[count - 2] for count in axes)
        raise PoemError(f"{name} needs an index of shape {shapes}, found {tuple(index.shape)}")
    if torch.onnx.is_in_onnx_export():
        return
    batch, points, _ = features.shape
    # A stray index would land in a neighbouring cloud, but checking for one would stall an accelerator.
    least, most = index.aminmax() if index.is_cpu and index.numel() else (0, 0)
    if len(index) != batch or not 0 <= least <= most < points:
        raise PoemError(f"{name} needs an index for each of {batch} clouds, with values from 0 to {points - 1}")


def onnx_node(op: str, inputs: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(f"{DOMAIN}::{op}", inputs, attributes, dtype=dtype, shape=shape, version=VERSION)


def _compiled(*tensors: Tensor) -> bool:
    return all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors) and poem_kernels.available()


def _through(kernel: str, tensors: Sequence[Tensor], *settings: Any) -> Tensor:
    from poem_models.eager import search

    arrays = (tensor.detach().contiguous().numpy() for tensor in tensors)
    return torch.from_numpy(getattr(search, kernel)(*arrays, *settings))


def _signs(features: Tensor) -> Tensor:
    return torch.where(features > 0, 1.0, -1.0)


def _pad_with_first(index: Tensor, count: int) -> Tensor:
    return torch.cat([index, index[..., :1].expand(-1, -1, count - index.shape[2])], dim=2)


def _search(reference: Tensor, queries: Tensor, choose: Callable[[Tensor], Tensor]) -> Tensor:
    """`choose` applied to the table of squared distances, for as many queries at a time as memory allows."""
    step = max(1, _DISTANCES_AT_ONCE // (reference.shape[0] * reference.shape[1]))
    return torch.cat([choose(_squared_distances(reference, some)) for some in queries.split(step, dim=1)], dim=1)


def _squared_distances(reference: Tensor, queries: Tensor) -> Tensor:
    """A table (batch, queries, reference). For wide features it leaves out |query|^2, which cannot change an order."""
    dtype = torch.promote_types(reference.dtype, torch.float32)
    reference, queries = reference.to(dtype), queries.to(dtype)
    if reference.shape[2] > EXACT_CHANNELS:
        with full_precision(reference):
            return torch.baddbmm(reference.square().sum(dim=2)[:, None], queries, reference.mT, alpha=-2)
    # Summed channel by channel, as the kernels do: on gridded clouds, the order of the additions decides near-ties.
    total = reference.new_zeros(())
    for channel in range(reference.shape[2]):
        total = total + (queries[:, :, None, channel] - reference[:, None, :, channel]).square()
    return total
