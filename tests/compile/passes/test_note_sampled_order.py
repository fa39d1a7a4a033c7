import numpy as np
import pytest

from poem_compile.ir.operators import FarthestPoints
from poem_compile.passes.note_sampled_order import note_sampled_order
from rewrites import Rewrite
from row_graphs import Sketch


@pytest.mark.parametrize(
    ("count", "among", "moved", "in_order"),
    [(7, 0, False, True), (8, 0, False, True), (9, 0, False, False), (7, 0, True, False), (7, 6, False, False)],
)
def test_only_a_smaller_sample_of_the_same_sample_is_its_first_points(count, among, moved, in_order):
    net = Sketch()
    grouped = net.apply("Mul", net.points, [1, 2, 0]) if moved else net.points
    centres = net.group(grouped, net.add(FarthestPoints(8), net.points))
    done = Rewrite(net, net.sample(centres, count, among), note_sampled_order)
    assert done.changed_nothing
    assert [sample.in_order for sample in done.all(FarthestPoints)] == [False, in_order]


def test_the_identity_holds():
    xyz = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    centres = xyz[FarthestPoints(30, among=50).meaning(xyz)[:, 0]]
    assert FarthestPoints(20).meaning(centres)[:, 0].tolist() == list(range(20))
