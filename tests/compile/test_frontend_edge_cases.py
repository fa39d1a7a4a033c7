"""Graphs that are easy to import wrongly. Each gives ONNX Runtime's answer, or is refused with its cause."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import poem_compile
import poem_runtime
from foreign_networks import clouds, exported, in_onnx_runtime, parsed, prepared
from imported_graphs import assert_matches, operators, run_imported
from poem_compile.frontend import import_onnx
from poem_runtime.errors import PoemError

RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "w": RANDOM.normal(size=(4, 6)),
    "v": np.array([0.5, -2.0, 0.0, 3.0]),
    "positive": np.array([0.5, 2.0, 0.1, 3.0]),
    "table": RANDOM.normal(size=(16, 4)),
    "levels": np.array([0.0, 1.0]),
    **{name: np.float32(x) for name, x in {"zero": 0, "one": 1, "two": 2, "minus": -1}.items()},
    **{f"at{axis}": [axis] for axis in range(6)},
    "last": [-1],
}
FIXED, SYMBOLIC = "float[1, 4, 64] x", "float[B, 4, N] x"


def pool(how, width, source, more=""):
    return f"{how}Pool<kernel_shape = [{width}], strides = [{width}]{more}>({source})"


@pytest.mark.parametrize(
    "body",
    [
        f"a = {pool('Max', 8, 'x')}  y = {pool('Max', 8, 'a')}",
        f"a = {pool('Average', 4, 'x')}  b = {pool('Average', 2, 'a')}  y = ReduceMean(b, at2)",
        f"a = {pool('Max', 5, 'x', ', ceil_mode = 1')}  y = GlobalMaxPool(a)",
        "a = MaxPool<kernel_shape = [3], strides = [2], pads = [1, 1]>(x)  y = GlobalMaxPool(a)",
        "s = Constant<value_ints = [1, 4, 8, 8]>()  r = Reshape(x, s)  a = ReduceMax(r, at2)  y = ReduceMax(a, at3)",
        """s = Constant<value_ints = [1, 4, 8, 8]>()  r = Reshape(x, s)
           a = MaxPool<kernel_shape = [4, 2], strides = [4, 2]>(r)  y = GlobalMaxPool(a)""",
    ],
)
def test_chained_pools_that_cover_the_points_are_one_pool(body):
    assert operators(assert_matches(parsed(body, FIXED, **CONSTANTS), clouds((1, 4, 64)))) == ["Pool"]


def test_a_graph_that_needs_one_window_has_that_many_points():
    body = f"a = {pool('Max', 8, 'x')}  b = {pool('Max', 4, 'a')}  r = Relu(b)  f = Flatten(r)  y = Gemm(f, w)"
    assert assert_matches(parsed(body, SYMBOLIC, **CONSTANTS), clouds((2, 4, 32))).input_layout.points == 32


@pytest.mark.parametrize(
    ("declared", "body", "message"),
    [
        (SYMBOLIC, f"a = {pool('Max', 4, 'x')}  y = GlobalMaxPool(a)", "windows of 4 from any number of points"),
        (SYMBOLIC, f"a = {pool('Average', 2, 'x')}  r = Relu(a)  y = ReduceMax(r, at2)", "windows of 2 from"),
        (SYMBOLIC, f"y = {pool('Max', 4, 'x')}", "windows of 4 from"),
        (FIXED, f"a = {pool('Max', 5, 'x')}  y = GlobalMaxPool(a)", "'a'.*slides"),
        (FIXED, f"a = {pool('Average', 8, 'x')}  y = GlobalMaxPool(a)", "'a'.*slides"),
        (FIXED, f"a = {pool('Average', 8, 'x')}  r = Relu(a)  y = GlobalAveragePool(r)", "'a'.*slides"),
        (SYMBOLIC, "s = Shape<start = 2>(x)  e = Equal(s, at5)  y = Where(e, x, one)", r"tests Eq\(points, 5\)"),
        (SYMBOLIC, "i = Cast<to = 7>(x)  y = Mul(i, i)", "int64 result may lie outside"),
        (
            SYMBOLIC,
            "g = Greater(x, zero)  u = Cast<to = 2>(g)  n = Not(g)  k = Cast<to = 2>(n)  y = Sub(u, k)",
            "uint8",
        ),
        (SYMBOLIC, "i = Cast<to = 7>(x)  y = Gather(positive, i)", "outside its table of 4 entries"),
    ],
)
def test_what_would_differ_is_refused(declared, body, message):
    with pytest.raises(PoemError, match=message):
        import_onnx(parsed(body, declared, **CONSTANTS))


WHOLE = "c = Clip(x, minus, two)  d = Mul(c, two)  i = Cast<to = 7>(d)"


@pytest.mark.parametrize(
    "body",
    [
        f"{WHOLE}  m = Constant<value = int64[4, 1] {{1, -2, 3, 1}}>()  p = MatMul(i, m)  y = Div(p, at3)",
        f"{WHOLE}  y = ReduceMean(i, at2)",
        f"{WHOLE}  y = Mod(i, at3)",
        "a = ArgMax<axis = 2, keepdims = 0>(x)  n = Sub(a, at4)  y = Gather(w, n)",
        "a = ArgMax<axis = 2, keepdims = 0>(x)  n = Sub(a, at5)  y = OneHot(n, at4, levels)",
        "e = Constant<value = float[3] {2, 2, 2}>()  m = ReduceMax(x, at2)  y = Pow(m, e)",
        "e = Constant<value = float[4] {0, 3, -2, 4}>()  y = Pow(x, e)",
        "s = Constant<value_ints = [-9]>()  y = Slice(x, s, s, at2, last)",
        "s = Constant<value = float {0.1}>()  q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)",
        "s = Shape<start = 1, end = 2>(x)  n = Sub(s, at1)  c = Cast<to = 1>(n)  y = Div(x, c)",
    ],
)
def test_whole_numbers_and_edge_cases(body):
    assert_matches(parsed(body, **CONSTANTS), clouds((3, 9, 4)) * 3)


@pytest.mark.parametrize("domain", ["", "ai.onnx"])
@pytest.mark.parametrize("opset", [9, 10, 11, 12, 13])
def test_constants_and_inputs_have_their_opsets_meaning(opset, domain):
    squeezed = "Squeeze<axes = [0]>(s)" if opset < 13 else "Squeeze(s, at0)"
    body = f"s = Softmax<axis = 1>(c)  q = {squeezed}  p = MatMul(x, q)  t = Softmax<axis = 1>(p)  y = Add(p, t)"
    model, points = parsed(body, opset=opset, c=RANDOM.normal(size=(1, 4, 1)) * np.ones(2), at0=[0]), clouds((2, 9, 4))
    expected = in_onnx_runtime(model, points)
    model.opset_import[0].domain = domain
    np.testing.assert_allclose(run_imported(import_onnx(model), points), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "outputs", "mode"),
    [(9, "y, a, b, c, d", ""), (13, "y, a, b, c, d", ""), (15, "y, a, b", "<training_mode = 1>")],
)
def test_a_batch_norm_in_training_mode_is_refused(opset, outputs, mode):
    with pytest.raises(PoemError, match="training mode"):
        import_onnx(parsed(f"{outputs} = BatchNormalization{mode}(x, v, v, v, positive)", SYMBOLIC, opset, **CONSTANTS))


@pytest.mark.parametrize(
    ("lookup", "count"),
    [
        ("e = Gather(table, c)", 16),
        ("n = Add(c, at3)  e = Gather(table, n)", 13),
        ("n = Sub(last, c)  a = Gather(table, n)  b = OneHot(c, at4, levels)  e = Add(a, b)", 4),
    ],
)
def test_a_table_limits_the_categories(lookup, count):
    body = f"{lookup}  p = ReduceMax<keepdims = 0>(x, at1)  y = Add(p, e)"
    model, points, numbers = (
        parsed(body, "float[B, N, 4] x, int64[B] c", **CONSTANTS),
        clouds((2, 5, 4)),
        np.array([0, count - 1]),
    )
    imported = import_onnx(model)
    assert imported.categories == count
    np.testing.assert_allclose(
        run_imported(imported, points, numbers), in_onnx_runtime(model, points, numbers), atol=1e-6
    )


@pytest.mark.parametrize(
    ("ending", "answer", "classes"),
    [
        ("y = ArgMax<axis = 1, keepdims = 0>(p)", "class", 4),
        ("a = ArgMax<axis = 1>(p)  y = Cast<to = 1>(a)", "class", 4),
        ("best, y = TopK(p, at1)", "class", 4),
        ("s = MatMul(p, v)  y = Greater(s, zero)", "class", 2),
        ("s = MatMul(p, v)  y = Sigmoid(s)", "probability", None),
        ("y = MatMul(p, v)", "scores", None),
        ("y = Sigmoid(p)", "scores", None),
    ],
)
def test_what_the_output_holds(ending, answer, classes):
    imported = assert_matches(parsed(f"p = ReduceMax<keepdims = 0>(x, at1)  {ending}", **CONSTANTS), clouds((5, 9, 4)))
    assert (imported.answer, imported.classes) == (answer, classes)


# Each function with a range that it is tried on.
FUNCTIONS = {
    **dict.fromkeys(["Sin", "Cos"], (-1e4, 1e4)),
    **dict.fromkeys(["Atan", "Asinh", "Round", "Floor", "Ceil"], (-1e8, 1e8)),
    **dict.fromkeys(["Sinh", "Cosh", "Mish", "Selu", "Celu", "Softsign", "Shrink", "ThresholdedRelu"], (-40, 40)),
    **dict.fromkeys(["Asin", "Acos", "Atanh", "Tan"], (-0.999, 0.999)),
    "Acosh": (1, 1e6),
}


def test_elementwise_functions_compile_to_float32_rounding():
    names = [f"x{place}" for place in range(len(FUNCTIONS))]
    steps = " ".join(f"{op}_ = {op}({name})" for op, name in zip(FUNCTIONS, names, strict=True))
    results = ", ".join(f"{op}_" for op in FUNCTIONS)
    split = f"{', '.join(names)} = Split<axis = 2, num_outputs = {len(names)}>(x)"
    powers = "p = Pow(x7, x15)  n = IsNaN(p)  power = Where(n, two, p)"
    model = parsed(
        f"{split} {steps} {powers} y = Concat<axis = 2>({results}, power)", f"float[B, N, {len(names)}] x", **CONSTANTS
    )
    shares = RANDOM.choice([-1, 1], (1, 3000, 1)) * 10 ** RANDOM.uniform(-8, 0, (1, 3000, 1))
    points = np.concatenate([np.maximum(shares * high, low) for low, high in FUNCTIONS.values()], 2).astype(np.float32)
    points[0, :4, 4:7] = [[0.5], [1.5], [-2.5], [2**22 + 1.5]]
    found = poem_runtime.load(poem_compile.compile(model))(points)
    np.testing.assert_allclose(found, in_onnx_runtime(model, points), rtol=3e-6, atol=4e-7)


class Normalised(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv1d(3, 12, 1), nn.GroupNorm(3, 12), nn.Conv1d(12, 5, 1))
        nn.init.normal_(self[1].weight), nn.init.normal_(self[1].bias)

    def forward(self, x):
        features = super().forward(x)
        return functional.max_pool1d(features, 20).view(x.size(0), -1)


@pytest.mark.parametrize("options", [{"opset": 9}, {"opset": 11, "symbolic": (0, 2)}, {"opset": 17, "symbolic": (0,)}])
def test_group_norm_at_old_and_new_opsets(options):
    assert_matches(exported(prepared(Normalised, (2, 3, 20)), (2, 3, 20), **options), clouds((2, 3, 20)))


def test_float16_weights_are_computed_in_float32():
    weights = RANDOM.normal(size=(4, 6)).astype(np.float16)
    model, points = (
        parsed("h = Cast<to = 10>(x)  p = MatMul(h, w)  r = Relu(p)  y = Cast<to = 1>(r)"),
        clouds((2, 9, 4)),
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    found = run_imported(assert_matches(model, points, tolerance=3e-3), points)
    np.testing.assert_allclose(found, np.maximum(points @ weights.astype(np.float32), 0), atol=1e-6)


class PooledByBatchVector(nn.Linear):
    """As PyTorch Geometric's global pools are written."""

    def forward(self, points, batch):
        x, clouds = super().forward(points), batch.max() + 1
        index, start = batch[:, None].expand_as(x), x.new_zeros(clouds, x.shape[1])
        count = x.new_zeros(clouds).scatter_add(0, batch, x.new_ones(x.shape[0])).clamp(min=1)
        most = start.scatter_reduce(0, index, x, "amax", include_self=False)
        return torch.cat([most, start.scatter_add(0, index, x) / count[:, None]], 1)


def test_pooling_by_a_batch_vector():
    torch.manual_seed(0)
    net, points, batch = PooledByBatchVector(3, 5).eval(), torch.randn(11, 3), torch.zeros(11, dtype=torch.long)
    sizes = ({0: "points"}, {0: "points"})
    model = torch.onnx.export(net, (points, batch), dynamic_shapes=sizes, dynamo=True, verbose=False).model_proto
    imported = import_onnx(model)
    assert len(imported.graph.inputs) == 1
    np.testing.assert_allclose(
        run_imported(imported, points[:7].numpy()), net(points[:7], batch[:7]).detach(), atol=1e-6
    )


CASES = "bi_real cascaded_pool float16 groupnorm mish pyg_max_batch sincos ste_round tnet_opset10 xnor_net"


@pytest.mark.parametrize("name", CASES.split())
def test_other_producers_files(shared, name):
    model = onnx.load(shared / "cases" / f"{name}.onnx")
    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    assert_matches(model, clouds(shape), tolerance=2e-3 if name == "float16" else 2e-5)
