"""The importer against ONNX Runtime, with the row graph evaluated by NumPy."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from foreign_networks import BiPointNet, FloatPointNet, clouds, exported, in_onnx_runtime, parsed, prepared
from imported_graphs import assert_matches, operators, run_imported
from poem_compile.frontend import import_onnx
from poem_compile.ir import graph as rows
from poem_runtime.errors import PoemError

SAMPLES = Path(__file__).parent / "samples"
RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "w": RANDOM.normal(size=(4, 6)),
    "w16": RANDOM.normal(size=(4, 16)),
    "w22": RANDOM.normal(size=(2, 2)),
    "kernel": RANDOM.normal(size=(6, 4, 1)),
    "v": np.array([0.5, -2.0, 0.0, 3.0]),
    "positive": np.array([0.5, 2.0, 0.1, 3.0]),
    **{name: np.float32(x) for name, x in {"zero": 0, "half": 0.5, "one": 1, "two": 2, "minus": -1}.items()},
    **{f"at{axis}": [axis] for axis in range(4)},
    "last": [-1],
    "pairs": [0, 0, 2, 2],
}


@pytest.mark.parametrize(
    "body",
    [
        *(f"y = {op}(x)" for op in ["Relu", "Sigmoid", "Tanh", "Erf", "Elu", "Softplus", "HardSwish", "HardSigmoid"]),
        "y = LeakyRelu<alpha = 0.2>(x)",
        "y = PRelu(x, v)",
        'y = Clip(x, "", half)',
        "a = Abs(x)  b = Pow(a, half)  c = Pow(x, two)  d = Neg(c)  e = Reciprocal(positive)  y = Mean(b, d, e)",
        "a = Less(x, v)  b = Greater(x, minus)  c = And(a, b)  d = Xor(c, b)  y = Where(d, x, v)",
        "y = Softmax<axis = 1>(x)",
        "y = LogSoftmax(x)",
        "y = LayerNormalization(x, v, positive)",
        "y = LpNormalization(x)",
        *(f"y = Reduce{op}<keepdims = 0>(x, at1)" for op in ["Max", "Min", "Sum", "Mean", "L1", "L2"]),
        "both = Concat<axis = 0>(at1, at2)  y = ReduceMean(x, both)",
        "a = Relu(x)  b = ArgMin<axis = 2, select_last_index = 1>(a)  y = Cast<to = 1>(b)",
        "a = Relu(x)  b = ArgMin<axis = 2, keepdims = 0>(a)  y = Gather(w, b)",
        "a, b = Split<axis = 2, num_outputs = 2>(x)  c = Sub(a, b)  y = Concat<axis = -1>(b, c, x)",
        "a = Slice(x, at3, at0, at2, last)  b = Gather<axis = 2>(x, at3)  y = Mul(a, b)",
        "p = Constant<value_ints = [0, 0, 1, 0, 0, 2]>()  y = Pad(x, p, half)",
        "t = Transpose<perm = [0, 2, 1]>(x)  c = Conv(t, kernel)  y = GlobalAveragePool(c)",
        "t = Transpose<perm = [0, 2, 1]>(x)  y = BatchNormalization(t, v, positive, v, positive)",
        "t = Transpose<perm = [0, 2, 1]>(x)  y = InstanceNormalization(t, v, positive)",
        "t = Transpose<perm = [0, 2, 1]>(x)  m = Transpose(w)  y = MatMul(m, t)",
        "t = Transpose<perm = [0, 2, 1]>(x)  c = MatMul(t, x)  y = Flatten(c)",
        "f = Flatten<axis = 2>(x)  m = Transpose(w)  y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(f, m, half)",
        "y = MatMul(x, v)",
        'y = Einsum<equation = "...c,cd">(x, w)',
        "r = Reshape(x, pairs)  t = Transpose<perm = [0, 1, 3, 2]>(r)  p = MatMul(t, w22)  y = MatMul(p, r)",
        """g = ReduceMax<keepdims = 0>(x, at1)  e = MatMul(g, w16)  s = Constant<value_ints = [-1, 4, 4]>()
           m = Reshape(e, s)  y = Einsum<equation = "bnc,bdc->bdn">(x, m)""",
        "g = ReduceMax(x, at1)  s = Shape(x)  e = Expand(g, s)  y = ReduceSum(e, at1)",
        "s = Shape(x)  n = Gather(s, at1)  c = Cast<to = 1>(n)  t = ReduceSum(x, at1)  y = Div(t, c)",
        "s = Shape(x)  z = ConstantOfShape(s)  y = Concat<axis = 2>(x, z)",
        "r = Constant<value_ints = [1, 1, 3]>()  t = Tile(x, r)  y = Relu(t)",
    ],
)
def test_operator_matches_onnx_runtime(body):
    assert_matches(parsed(body, **CONSTANTS), clouds((3, 9, 4)) * 3)


@pytest.mark.parametrize(
    ("declared", "shape", "body", "kernel"),
    [
        ("[1, 4, 9]", (1, 4, 9), "c = Conv(x, k)  y = MaxPool<kernel_shape = [9]>(c)", (6, 4, 1)),
        ("[B, 4, N]", (2, 4, 9), "c = AveragePool<kernel_shape = [9], strides = [9]>(x)  y = Flatten(c)", (6, 4, 1)),
        ("[2, 9, 4]", (2, 9, 4), "c = Conv(x, k)  y = GlobalMaxPool(c)", (6, 9, 1)),
        ("[B, 4, N]", (2, 4, 9), "y = Conv<group = 2>(x, k)", (6, 2, 1)),
        ("[B, 4, N, 1]", (2, 4, 9, 1), "y = Conv(x, k)", (6, 4, 1, 1)),
        ("[B, 1, N, 4]", (2, 1, 9, 4), "y = Conv(x, k)", (6, 1, 1, 4)),
        ("[N, 4]", (9, 4), "y = Gemm(x, k)", (4, 6)),
    ],
)
def test_the_graphs_own_layout_is_kept(declared, shape, body, kernel):
    assert_matches(parsed(body, f"float{declared} x", k=RANDOM.normal(size=kernel)), clouds(shape))


def test_a_fixed_point_count_is_enforced():
    layout = import_onnx(parsed("y = GlobalMaxPool(x)", "float[1, 4, 9] x")).input_layout
    with pytest.raises(PoemError, match=r"shape \(4, 9\) or \(batch, 4, 9\), got \(1, 4, 10\)"):
        layout.to_rows(np.zeros((1, 4, 10)), 4)


@pytest.mark.parametrize(
    ("zero", "body"),
    [
        (0, "y = Sign(x)"),
        (-1, "c = Greater(x, zero)  y = Where(c, one, minus)"),
        (1, "c = GreaterOrEqual(x, zero)  y = Where(c, one, minus)"),
        (1, "c = Less(x, zero)  y = Where(c, minus, one)"),
        (-1, "c = GreaterOrEqual(zero, x)  y = Where(c, minus, one)"),
        (-1, "c = LessOrEqual(x, zero)  n = Not(c)  y = Where(n, one, minus)"),
        (-1, "c = Greater(x, zero)  f = Cast<to = 1>(c)  d = Mul(f, two)  y = Sub(d, one)"),
        (1, "c = GreaterOrEqual(x, zero)  f = Cast<to = 1>(c)  d = Sub(f, half)  y = Mul(d, two)"),
        (0, "a = Greater(x, zero)  b = Less(x, zero)  p = Cast<to = 1>(a)  n = Cast<to = 1>(b)  y = Sub(p, n)"),
        (1, "s = Sign(x)  h = Add(s, half)  y = Sign(h)"),
        (1, "s = Sign(x)  e = Equal(s, zero)  y = Where(e, one, s)"),
        (0, "s = Sign(x)  d = Sub(s, x)  y = Add(x, d)"),
        (0, "s = Sign(x)  c = Clip(x, minus, one)  d = Sub(s, c)  y = Add(d, c)"),
        (0, "s = Sign(x)  t = Tanh(x)  d = Sub(t, t)  y = Add(s, d)"),
    ],
)
def test_every_spelling_of_a_sign_is_one_operator(zero, body):
    points = clouds((2, 200, 4)) * 10.0 ** RANDOM.integers(-8, 6, (2, 200, 4)).astype(np.float32)
    points[:, :2] = np.array([[0.0], [-0.0]])
    (node,) = assert_matches(parsed(body, **CONSTANTS), points, tolerance=0).graph
    assert (node.op_type, rows.attribute(node, "zero")) == ("Sign", zero)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("c = Greater(x, v)  n = Neg(positive)  y = Where(c, positive, n)", ["Sub", "Sign", "Mul"]),
        ("c = Greater(x, zero)  y = Where(c, two, minus)", ["Greater", "Where"]),
        ("s = Sign(x)  n = Neg(x)  d = Sub(s, n)  y = Add(d, n)", ["Sign", "Mul", "Sub", "Add"]),
        ("a = Mul(x, positive)  y = Mul(a, half)", ["Mul", "Mul"]),
    ],
)
def test_near_misses_keep_their_steps(body, expected):
    points = clouds((2, 50, 4))
    points[:, 0] = CONSTANTS["v"]
    assert operators(assert_matches(parsed(body, **CONSTANTS), points, tolerance=0)) == expected


@pytest.mark.parametrize(
    ("declared", "body"),
    [
        ("int64[B]", "e = Gather(w, c)  h = Unsqueeze(e, at1)"),
        ("int64[B, 1]", "levels = Constant<value_floats = [0.0, 1.0]>()  h = OneHot(c, at3, levels)"),
        ("float[B, 3]", "h = Unsqueeze(c, at1)"),
    ],
)
def test_categories(declared, body):
    joined = """s = Shape<end = 2>(x)  e1 = Concat<axis = 0>(s, at1)  r = Expand(h, e1)  y = Concat<axis = 2>(x, r)"""
    model, points = parsed(f"{body} {joined}", f"float[B, N, 4] x, {declared} c", **CONSTANTS), clouds((2, 5, 4))
    numbers = np.array([2, 0])
    given = {"int64[B]": numbers, "int64[B, 1]": numbers[:, None], "float[B, 3]": np.eye(3, dtype=np.float32)[numbers]}
    expected = in_onnx_runtime(model, points, given[declared])
    np.testing.assert_array_equal(run_imported(import_onnx(model), points, numbers), expected)


@pytest.mark.parametrize(
    ("batch", "options"),
    [(1, {"opset": 13}), (2, {"opset": 17}), (2, {"symbolic": (0, 2)}), (2, {"dynamo": True, "symbolic": (0, 2)})],
)
def test_float_pointnet_from_either_exporter(batch, options):
    # The point count equals a layer's width, which fixed sizes must not confuse.
    shape = (batch, 3, 70)
    model = exported(prepared(lambda: FloatPointNet(segment=True), shape), shape, **options)
    imported = assert_matches(model, clouds((3, 3, 41) if "symbolic" in options else shape), tolerance=1e-3)
    products = [node.name for node in imported.graph if node.op_type in ("Dense", "Transform")]
    assert products[:2] == ["align_points.points.0.0", "align_points.points.1.0"]
    assert len(set(products)) == len(products) == 15


def test_external_data(tmp_path):
    shape = (2, 30, 3)
    model = exported(prepared(BiPointNet, shape), shape, symbolic=(0, 1))
    expected = in_onnx_runtime(model, clouds(shape))
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    np.testing.assert_allclose(run_imported(import_onnx(tmp_path / "net.onnx"), clouds(shape)), expected, atol=1e-5)
    (tmp_path / "net.data").unlink()
    with pytest.raises(PoemError, match=r"net\.onnx: cannot read its external data: .*net\.data"):
        import_onnx(tmp_path / "net.onnx")


def test_brevitas_export():
    imported, sample = import_onnx(SAMPLES / "brevitas.onnx"), np.load(SAMPLES / "brevitas.npz")
    np.testing.assert_allclose(run_imported(imported, sample["clouds"]), sample["logits"], atol=1e-5)
    assert [rows.attribute(node, "zero") for node in imported.graph if node.op_type == "Sign"] == [1, 1, 1]


def test_local_functions_are_inlined():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18, "mine": 1]>
        g (float[B, N, 4] x) => (y) { y = mine.Twice(x) }
        <domain: "mine", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }""")
    assert operators(assert_matches(model, clouds((2, 5, 4)))) == ["Add"]


def with_outputs(*names):
    body = "pooled = ReduceMax(x, at1)  features = Flatten(pooled)  y = MatMul(pooled, w)  other = Abs(pooled)"
    model = parsed(body, **CONSTANTS)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model


def test_an_output_is_chosen_by_name_or_by_being_computed_from_the_others():
    assert operators(import_onnx(with_outputs("y", "features"))) == ["Pool", "Dense"]
    assert operators(import_onnx(with_outputs("features", "y"), "y")) == ["Pool", "Dense"]
    assert operators(import_onnx(with_outputs("y", "features"), "features")) == ["Pool"]
    for names in [("features", "y"), ("other", "y"), ("y", "other")]:
        with pytest.raises(PoemError, match=f"the outputs '{names[0]}', '{names[1]}'; choose one"):
            import_onnx(with_outputs(*names))
    with pytest.raises(PoemError, match="no output 'scores'; its outputs are 'y', 'other'"):
        import_onnx(with_outputs("y", "other"), "scores")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = NonZero(x)", r"node 'y' \(NonZero\) is not supported: no kernel"),
        ("y = ReduceMean(x, at0)", "over the batch"),
        ("y = Gather<axis = 1>(x, at2)", "indices fixed during export along the points"),
        ("y = Slice(x, at0, at2, at1)", "slices along the points"),
        ("t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(x, t)", "pairs every point"),
        ("t = Transpose<perm = [0, 2, 1]>(x)  y = Flatten(t)", "would mix"),
        ("t = Transpose<perm = [0, 2, 1]>(x)  y = MaxPool<kernel_shape = [2]>(t)", "slides"),
        ("i = Cast<to = 2>(x)  y = Cast<to = 1>(i)", r"node 'i' \(Cast\).*may lie outside 0 to 255"),
        ("y = MatMul(x, w22)", "multiplies"),
        ("y = Add(x, missing)", "'missing', which no node computes"),
        ("y = Transpose<perm = [0, 7, 1]>(x)", "malformed"),
        ("r = RandomUniform<shape = [4]>()  y = Add(x, r)", "random"),
        ("y = Identity(x)", "nothing to compile"),
    ],
)
def test_what_is_unsupported_is_named(body, message):
    with pytest.raises(PoemError, match=message):
        import_onnx(parsed(body, **CONSTANTS))


@pytest.mark.parametrize("content", [None, b"", b"ply\nformat ascii 1.0\n", b"PK\x03\x04" * 9, "half"])
def test_a_file_that_is_not_onnx(tmp_path, content):
    path = tmp_path / "net.onnx"
    if content is not None:
        path.write_bytes((SAMPLES / "brevitas.onnx").read_bytes()[:9000] if content == "half" else content)
    with pytest.raises(PoemError, match=r"^.*net\.onnx: (not an ONNX model|cannot read it).*$"):
        import_onnx(path)
