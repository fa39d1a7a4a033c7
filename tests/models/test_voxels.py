"""Each voxel operator's three forms (compiled kernel, plain PyTorch, ONNX function body) against loops in NumPy."""

import itertools
import math
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import poem_compile
import poem_models
from poem_compile.compare import compare
from poem_compile.verify.twin import open_session
from poem_models import geometry, voxels
from poem_models.eager import support
from poem_runtime.devices.runner import load_anywhere
from poem_runtime.errors import PoemError

SIZE, STEP = 0.25, 2**-6


def make_scan(kind):
    rng = np.random.default_rng(1)
    xyz = {
        "dense": lambda: rng.uniform(-0.6, 0.6, (700, 3)),
        "on the faces": lambda: rng.integers(-6, 7, (300, 3)) / 8,
        # Long runs in one cell, which come back to it later.
        "scanned": lambda: np.column_stack([np.cos(t := np.arange(900) / 70), np.sin(t), t / 30]),
        # Keys of more than 32 bits, and points beyond the last cell.
        "wide": lambda: np.vstack([rng.normal(0, 3e4, (60, 3)), rng.uniform(0, 1, (60, 3)), [[1e9, -1e9, 0]] * 2]),
        "one cell": lambda: rng.uniform(0, 0.2, (40, 3)),
        "single": lambda: rng.uniform(-1, 1, (1, 3)),
    }[kind]()
    return np.column_stack([xyz, rng.normal(size=(len(xyz), 2))]).astype(np.float32)


class Everything(nn.Module):
    def forward(self, points):
        found = []
        for size, count in ((SIZE, 27), (SIZE, 5), ((SIZE, 2 * SIZE, math.inf), 9)):
            cells = voxels.voxelise(points, size)
            found += [cells.index, voxels.grid_neighbours(cells, count)]
        pools = [pool(points, cells) for pool in (voxels.cell_max, voxels.cell_min, voxels.cell_mean)]
        shapes = voxels.local_shape(pools[2][..., :3], found[-1], SIZE)
        return *found, *pools, voxels.cell_mean(points, cells, STEP), voxels.spread(pools[0], cells), shapes


@cache
def session():
    return open_session(poem_models.to_onnx(Everything(), torch.rand(1, 50, 5)))


def slow_cells(scan, sizes):
    places = [tuple(np.floor(np.clip(point[:3] / np.float32(sizes), -5e5, 5e5)).astype(int)) for point in scan]
    numbers = {place: number for number, place in enumerate(sorted(set(places)))}
    return numbers, np.array([numbers[place] for place in places])


def slow_neighbours(numbers, count):
    columns = [(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (-1, -1), (1, 1), (-1, 1), (1, -1)]
    lists = []
    for (x, y, z), own in numbers.items():
        around = [numbers.get((x + dx, y + dy, z + dz), own) for (dx, dy), dz in itertools.product(columns, (-1, 0, 1))]
        lists.append([own, *(other for other in around if other != own), *[own] * count][:count])
    return np.array(lists)


def slow_shape(xyz, listed):
    """By linear algebra, where the operator has closed forms."""
    offsets = (xyz[list(dict.fromkeys(listed))].astype(float) - xyz[listed[0]]) / SIZE
    mean, spread = offsets.mean(0), np.cov(offsets.T, bias=True) if len(offsets) > 1 else np.zeros((3, 3))
    spread += 1e-4 * np.eye(3)
    (c, b, a), (narrow, long) = np.linalg.eigvalsh(spread), np.linalg.eigvalsh(spread[:2, :2])
    slope, pairs = np.linalg.solve(spread[:2, :2] + 0.02 * np.eye(2), spread[:2, 2]), a * b + a * c + b * c
    return [
        *(len(offsets), mean[2], np.hypot(*mean[:2]), *np.sqrt([spread[2, 2], long, narrow, pairs / (a + b + c)])),
        *((a * b * c / pairs) ** 0.25, long * narrow / pairs, slope @ mean[:2] - mean[2], np.hypot(*slope)),
        *(-offsets[:, 2].min(), offsets[:, 2].max(), *slope),
    ]


@pytest.fixture(params=["kernels", "plain"])
def eager_form(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(support, "available", lambda: False)


@pytest.mark.parametrize("kind", ["dense", "on the faces", "scanned", "wide", "one cell", "single"])
@pytest.mark.parametrize("form", ["kernels", "plain", "onnx"])
def test_operators_agree_with_loops(form, kind, monkeypatch):
    scan = make_scan(kind)
    if form == "plain":
        monkeypatch.setattr(support, "available", lambda: False)
    if form == "onnx":
        found = [x[0] for x in session().run(None, {"points": scan[None]})]
    else:
        found = [x[0].numpy() for x in Everything()(torch.from_numpy(scan)[None])]
    expected = []
    for sizes, count in (([SIZE] * 3, 27), ([SIZE] * 3, 5), ([SIZE, 2 * SIZE, math.inf], 9)):
        numbers, index = slow_cells(scan, sizes)
        expected += [index, slow_neighbours(numbers, count)]
    members = [scan[index == cell].astype(float) for cell in range(len(numbers))]
    most, least, mean = (np.array([how(rows, axis=0) for rows in members]) for how in (np.max, np.min, np.mean))
    expected += [np.float32(x) for x in (most, least, mean, np.floor(mean / STEP) * STEP, most[index])]
    for ours, theirs in zip(found, expected, strict=False):
        np.testing.assert_array_equal(ours, theirs)
    shapes = [slow_shape(np.float32(mean[:, :3]), listed) for listed in expected[5]]
    np.testing.assert_allclose(found[-1], shapes, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("channels", [3, 16, 70])
def test_gradients_agree_with_loops(eager_form, channels):
    torch.manual_seed(0)
    cells = voxels.voxelise(torch.from_numpy(make_scan("scanned"))[None], SIZE)
    x, weights = torch.randn(1, 900, channels, requires_grad=True), torch.randn(1, 900, channels)
    members = [x[0, cells.index[0] == cell] for cell in range(cells.count)]
    for pool, how in ((voxels.cell_max, torch.amax), (voxels.cell_min, torch.amin), (voxels.cell_mean, torch.mean)):
        slow = torch.stack([how(rows, 0) for rows in members])[cells.index.long()]
        results = voxels.spread(pool(x, cells), cells), slow
        torch.testing.assert_close(*(torch.autograd.grad(y, x, weights, retain_graph=True) for y in results))


def test_a_point_that_is_not_a_number_has_a_cell(eager_form):
    points = torch.tensor([[[0.0, 0, 0], [math.nan, 0, 0], [math.inf, 0, 0]]])
    assert voxels.voxelise(points, 1).index.tolist() == [[1, 0, 2]]


def test_bad_arguments_are_named():
    points = torch.rand(1, 20, 3)
    cells = voxels.voxelise(points, 0.5)
    for message, call in {
        "one scan at a time": lambda: voxels.voxelise(torch.rand(2, 20, 3), 1),
        "one size above 0 or three": lambda: voxels.voxelise(points, 0),
        "needs x, y and z": lambda: voxels.voxelise(points[..., :2], 1),
        r"shape \(1, rows, channels\)": lambda: voxels.voxelise(points[:, :0], 1),
        "needs 20 rows": lambda: voxels.cell_max(points[:, :19], cells),
        f"needs {cells.count} rows": lambda: voxels.spread(points, cells),
        "from 1 to 27": lambda: voxels.grid_neighbours(cells, 28),
        "power of two": lambda: voxels.cell_mean(points, cells, 0.1),
        "values from 0 to 19": lambda: voxels.local_shape(points, torch.full((1, 2, 2), 20)),
    }.items():
        with pytest.raises(PoemError, match=message):
            call()


class OwnNetwork(nn.Module):
    """It mixes the voxel operators with a search among the cells, a pool over them, and a size read from them."""

    def __init__(self, spreads=True):
        super().__init__()
        self.first, self.spreads = nn.Linear(3, 32), spreads
        self.block, self.last = poem_models.layers.Block(32, 32, binary=True), nn.Linear(32, 4)

    def forward(self, points):
        cells = voxels.voxelise(points, 0.3)
        places = voxels.cell_mean(points, cells)
        x = voxels.cell_max(self.first(points - voxels.spread(places, cells)), cells)
        x = self.block(x, voxels.grid_neighbours(cells, 12))
        x = x + geometry.group(x, geometry.nearest(places, places, 3)).mean(2)
        x = self.last(x - x.amax(1, keepdim=True).expand(-1, x.shape[1], -1))
        return voxels.spread(x, cells) if self.spreads else x


def test_a_network_of_ones_own_compiles_and_verifies():
    torch.manual_seed(0)
    network, scans = OwnNetwork().eval(), np.random.default_rng(0).uniform(-1, 1, (2, 500, 3)).astype(np.float32)
    exported = poem_models.to_onnx(network)
    model = load_anywhere(poem_compile.compile(exported))
    with torch.no_grad():
        expected = np.concatenate([network(scan[None]) for scan in torch.from_numpy(scans)])
    np.testing.assert_allclose(model(scans), expected, atol=1e-5)
    comparison = compare(model, exported, scans)
    assert not comparison.fault and len(comparison.findings) == 3
    with pytest.raises(PoemError, match="a row for each cell; spread it back"):
        poem_compile.compile(OwnNetwork(spreads=False))
