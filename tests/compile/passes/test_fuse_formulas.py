from poem_compile.cpu.operators import Formula
from poem_compile.cpu.passes.fuse_formulas import MOST_STEPS, fuse_formulas
from poem_compile.passes.fold_thresholds import fold_thresholds
from poem_compile.passes.recognise_bit_products import recognise_bit_products
from rewrites import Rewrite
from row_graphs import Sketch


def test_steps_of_one_shape_become_one_formula():
    net = Sketch()
    shifted = net.apply("Add", net.points, 1)
    done = Rewrite(net, net.apply("Mul", net.apply("Exp", shifted), shifted), fuse_formulas)
    assert (done.before, done.after) == ("Mul(Exp(Add(x)), Add(x))", "Formula(x)")
    assert done.one(Formula).steps == (("Add", (0, 1)), ("Exp", (2,)), ("Mul", (3, 2)))


def test_a_formula_ends_in_its_threshold():
    net = Sketch()
    output = net.binary(net.apply("Sub", net.points, net.pool(net.points)), 4)
    done = Rewrite(net, output, recognise_bit_products, fold_thresholds, fuse_formulas)
    assert done.before == "Add(Mul(Real(BitProduct(Threshold(Sub(x, Pool(x)))))))"
    assert done.after == "Formula(BitProduct(Formula(x, Pool(x))))"


def test_a_step_with_fewer_rows_or_another_reader_is_not_repeated():
    net = Sketch()
    output = net.apply("Sub", net.points, net.apply("Abs", net.pool(net.points)))
    assert Rewrite(net, output, fuse_formulas).after == "Formula(x, Formula(Pool(x)))"
    net = Sketch()
    sizes = net.apply("Abs", net.points)
    output = net.concat(net.apply("Sqrt", sizes), sizes)
    assert Rewrite(net, output, fuse_formulas).after == "Concat(Formula(Formula(x)), Formula(x))"


def test_a_very_long_formula_is_cut():
    net = Sketch()
    x = net.points
    for _ in range(MOST_STEPS + 1):
        x = net.apply("Add", x, 1)
    assert [len(formula.steps) for formula in Rewrite(net, x, fuse_formulas).all(Formula)] == [1, MOST_STEPS]
