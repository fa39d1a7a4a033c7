"""The operators' records, the checker, the printer and the dump."""

import re

import numpy as np
import onnx_ir as ir
import pytest

from poem_compile.cpu import backend, targets
from poem_compile.cpu.calls import KERNELS
from poem_compile.cpu.passes import cpu_passes
from poem_compile.ir import graph as rows
from poem_compile.ir.checker import check
from poem_compile.ir.operators import BitProduct, Bits, Concat, Dense, Elementwise, Group, Operator, Pool, Take
from poem_compile.ir.printer import printed
from poem_compile.ir.reference import evaluate
from poem_compile.ir.rewriting import rewrite
from poem_compile.ir.types import BITS, CLOUD, COUNTS, INDEX, POINTS, REAL, GraphError, Type
from poem_compile.passes import OPTIMISATIONS, optimise
from poem_kernels.schedules.tiling import Tiling
from poem_runtime.errors import PoemError
from row_graphs import Sketch, grid_cloud

XYZ, CENTRES = Type(REAL, (POINTS,), 3), Type(REAL, (8,), 3)


def network():
    net = Sketch()
    centres = net.sample(net.points, 7)
    offsets = net.apply("Sub", net.group(net.points, net.ball(centres=centres)), centres)
    local = net.pool(net.binary(net.unit(net.real(offsets, 64), 64), 128))
    whole = net.unit(net.pool(net.binary(net.real(net.points, 30), 20)), 5)
    return net.graph(net.concat(local, whole, net.pool(net.sign(net.points, 0), "sum")))


@pytest.mark.parametrize(
    ("operator", "operands", "problem"),
    [
        (Elementwise("Add"), [XYZ, CENTRES], "rows do not broadcast"),
        (Elementwise("Add"), [XYZ, XYZ._replace(channels=2)], "channels do not broadcast"),
        (Elementwise("Add"), [XYZ], "takes 2 operands"),
        (Elementwise("Abs"), [XYZ._replace(element=BITS)], r"takes real, not bits\[points, 3\]"),
        (Dense(np.ones((4, 2), np.float32)), [XYZ], "a row of weights for each input"),
        (Take(np.array([3])), [XYZ], "not there"),
        (Concat(), [XYZ, XYZ._replace(element=BITS)], "takes real"),
        (Group(), [XYZ, CENTRES], "takes index"),
        (Group(), [Type(REAL, (8, 4), 3), Type(INDEX, (2,), 1)], "edges cannot be grouped"),
        (Pool("sum"), [XYZ._replace(element=COUNTS[0])], "takes real"),
        (BitProduct(np.ones((2, 255), bool), 1, COUNTS[0]), [Type(BITS, CLOUD, 255)], "too narrow"),
    ],
)
def test_a_type_rule_refuses(operator, operands, problem):
    with pytest.raises(GraphError, match=problem):
        operator.type_rule(*operands)


def misstate_a_type(graph):
    graph[0].outputs[0].shape = ir.Shape([POINTS, 9])


def put_a_reader_first(graph):
    graph.insert_before(graph[0], graph[1])


def leave_a_flag(graph):
    graph[0].meta["fast"] = True


def add_an_operand(graph):
    graph[0].resize_inputs(2)
    graph[0].replace_input_with(1, graph.inputs[0])


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (misstate_a_type, r"Dense\(real\[points, 3\]\) in Dense0: its result is real\[points, 9\], where its rule"),
        (put_a_reader_first, "Pool1: an operand is not computed before it"),
        (leave_a_flag, "not an attribute"),
        (add_an_operand, "in Dense0: .*3 were given"),
    ],
)
def test_the_checker_names_the_node(damage, problem):
    net = Sketch()
    graph = net.graph(net.pool(net.real(net.points, 4)))
    check(graph)
    damage(graph)
    with pytest.raises(GraphError, match=problem):
        check(graph)


def test_a_pass_that_changes_a_type_is_named():
    def pack_the_output(node, tape):
        return tape.add(Bits(True), *node.inputs) if node.op_type == "Store" else None

    with pytest.raises(GraphError, match=r"careless: pack_the_output replaced real\[7, 136\] by bits"):
        optimise(network(), {"careless": lambda graph: rewrite(graph, pack_the_output)})


def test_after_every_pass_each_value_has_its_type_and_the_output_is_the_same():
    cloud, seen = grid_cloud(50), []
    expected = evaluate(network(), cloud)

    def has_its_shape(value, _, result):
        sizes = {POINTS: len(cloud), "slices": 1}
        assert result.shape == (*(sizes.get(size, size) for size in rows.rows_of(value)), rows.channels_of(value))
        return result

    def observe(step, graph):
        seen.append({node.op_type for node in graph})
        np.testing.assert_array_equal(evaluate(graph, cloud, steer=has_its_shape), expected, err_msg=step)

    optimise(network(), cpu_passes(Tiling()), observe)
    assert {"Distinct", "LeastMismatches", "Partial", "Columns", "Formula"} <= seen[-1] <= {*KERNELS, "Group"}


def test_every_kernel_has_a_record():
    def names(operator):
        return {operator.__name__}.union(*map(names, operator.__subclasses__()))

    assert set(KERNELS) <= names(Operator)


def test_the_printer():
    net = Sketch()
    scaled = net.apply("Mul", net.apply("Add", net.real(net.points, 5), np.arange(5)), 0.5)
    graph = net.graph(net.take(net.pool(net.group(scaled, net.ball())), [4, 0]))
    for node in graph:
        node.name = "ball" if node is graph[3] else "layer"
    assert printed(graph).splitlines() == [
        "%0 real[points, 3]     = input points",
        "%1 real[points, 5]     = Dense(%0, weights=<3x5>)  # layer",
        "%2 real[points, 5]     = Add(%1, <5>)",
        "%3 real[points, 5]     = Mul(%2, 0.5)",
        "%4 index[points, 6, 1] = BallQuery(%0, %0, count=6, radius=0.5)  # ball",
        "%5 real[points, 6, 5]  = Group(%3, %4)  # layer",
        "%6 real[points, 5]     = Pool(%5, how=max)",
        "%7 real[points, 2]     = Take(%6, channels=[4 0])",
        "return %7",
    ]


def test_a_dump_has_every_step_and_replaces_only_an_earlier_dump(tmp_path):
    def dump():
        backend.build(network(), targets.find("pi4").machines, "poem_test", dump=tmp_path)

    notes = tmp_path / "00-import.txt"
    notes.write_text("my own notes")
    with pytest.raises(PoemError, match="00-import"):
        dump()
    assert notes.read_text() == "my own notes"
    notes.write_text("# poem compile: import\nan earlier graph")
    dump()

    files = sorted(tmp_path.iterdir())
    optimisations = [step.__name__ for step in OPTIMISATIONS]
    steps = ["import", "attach_arrays", "recognise_bit_products", *optimisations, *cpu_passes(Tiling()), "plan"]
    assert [file.stem[3:] for file in files] == steps
    assert notes.read_text().count("\n") > 20
    assert all(re.search("points, the output (is the same|moved by)", file.read_text()) for file in files[1:-1])
    assert re.search(r"edges of %\d+\n +%\d+ +Formula +thread \+", files[-1].read_text())
