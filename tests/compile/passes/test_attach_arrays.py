import pytest

from poem_compile.ir import graph as rows
from poem_compile.ir.types import CLOUD
from poem_compile.passes.attach_arrays import attach_arrays
from rewrites import Rewrite
from row_graphs import Sketch


def test_every_reader_of_the_points_reads_one_copy():
    net = Sketch()
    done = Rewrite(net, net.concat(net.real(net.points, 4), net.points), attach_arrays)
    assert done.before == "Concat(Dense(x), x)"
    assert done.after == "Store(Concat(Dense(Load(x)), Load(x)))"
    assert [node.op_type for node in done.graph].count("Load") == 1


def test_a_network_that_returns_its_input_still_copies_it():
    net = Sketch()
    assert Rewrite(net, net.points, attach_arrays).after == "Store(Load(x))"


@pytest.mark.parametrize("used", [True, False])
def test_the_category_is_loaded_only_if_it_is_read(used):
    net, category = Sketch(), rows.table("category", CLOUD, 1)
    graph = net.graph(net.apply("Add", net.points, category if used else 1))
    graph.inputs.append(category)
    attach_arrays(graph)
    assert ("LoadCategory" in [node.op_type for node in graph]) == used
