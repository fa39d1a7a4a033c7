"""The geometry operators in standard ONNX, as model-local functions, so that any ONNX runtime can run an export.

The compiler never reads these bodies: it knows each operator by name. No body depends on the batch or point count.
"""

import re

import onnx
import onnx.parser

from poem_models import voxels_onnx

DOMAIN = "poem"
VERSION = 1
# Up to this width a squared distance is summed channel by channel, so that it is the same float everywhere.
EXACT_CHANNELS = 4
WEIGHT_FLOOR = 1e-8

_CONSTANTS = """
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    at0 = Constant<value_ints = [0]>()
    at1 = Constant<value_ints = [1]>()
    at2 = Constant<value_ints = [2]>()
    last = Constant<value_ints = [-1]>()
"""


def _squared_distances(reference: str, queries: str, channels: int) -> str:
    """Statements that leave the table (batch, queries, reference) in `squares`."""
    names = range(channels)
    lines = [
        f"columns = Transpose<perm = [0, 2, 1]>({reference})",
        f"{', '.join(f'r{c}' for c in names)} = Split<axis = 1, num_outputs = {channels}>(columns)",
        f"{', '.join(f'q{c}' for c in names)} = Split<axis = 2, num_outputs = {channels}>({queries})",
        *(f"d{c} = Sub(q{c}, r{c})\n s{c} = Mul(d{c}, d{c})" for c in names),
        "sum1 = Add(s0, s1)",
        *(f"sum{c} = Add(sum{c - 1}, s{c})" for c in names[2:]),
        f"squares = Identity(sum{channels - 1})",
    ]
    return "\n".join(lines)


def _smallest(table: str, cloud: str) -> str:
    """Statements that leave each row's smallest entries in `values` and `places`, and in `slots` the positions that
    pad such a list to `count` with its first entry. TopK puts the lower index first among equals."""
    return f"""
    count = Constant<value_int: int = @count>()
    size = Shape<start = 1, end = 2>({cloud})
    kept = Min(size, count)
    values, places = TopK<largest = 0>({table}, kept)
    wanted = Range(zero, count, one)
    present = Less(wanted, size)
    slots = Where(present, wanted, zero)
    """


_FUNCTIONS = {
    "FarthestPoints": f"""<count> (xyz) => (index) {{ {_CONSTANTS}
    count = Constant<value_int: int = @count>()
    products = Mul(xyz, xyz)
    xx, yy, zz = Split<axis = 2, num_outputs = 3>(products)
    planar = Add(xx, yy)
    lengths = Add(planar, zz)
    start = ArgMax<axis = 1, keepdims = 0>(lengths)
    row = Transpose<perm = [0, 2, 1]>(lengths)
    row_shape = Shape(row)
    far = ConstantOfShape<value = float[1] {{inf}}>(row_shape)
    unused, final_gaps, picks = Loop(count, "", start, far) <body = pick (
        int64 step, bool going, int64[?, 1] current, float[?, 1, ?] gaps
    ) => (bool still_going, int64[?, 1] next, float[?, 1, ?] new_gaps, int64[?] picked) {{
        still_going = Identity(going)
        address = Unsqueeze(current, last)
        centre = GatherND<batch_dims = 1>(xyz, address)
        {_squared_distances("xyz", "centre", 3)}
        new_gaps = Min(gaps, squares)
        next = ArgMax<axis = 2, keepdims = 0>(new_gaps)
        picked = Squeeze(current, at1)
    }}>
    index = Transpose<perm = [1, 0]>(picks)
    }}""",
    "FarthestOfFirst": f"""<count, among> (xyz) => (index) {{ {_CONSTANTS}
    among = Constant<value_int: int = @among>()
    end = Unsqueeze(among, at0)
    first = Slice(xyz, at0, end, at1)
    index = {DOMAIN}.FarthestPoints<count: int = @count>(first)
    }}""",
    "BallQuery": f"""<radius, count> (xyz, centres) => (index) {{ {_CONSTANTS}
    {_squared_distances("xyz", "centres", 3)}
    radius = Constant<value_float: float = @radius>()
    limit = Mul(radius, radius)
    inside = LessOrEqual(squares, limit)
    missing_row = Shape<start = 1, end = 2>(xyz)
    missing = Squeeze(missing_row)
    numbers = Range(zero, missing, one)
    ranks = Where(inside, numbers, missing)
    {_smallest("ranks", "xyz")}
    hits = Gather<axis = 2>(values, slots)
    first_hit = Slice(values, at0, at1, at2)
    any_hit = Less(first_hit, missing)
    closest = ArgMin<axis = 2>(squares)
    first = Where(any_hit, first_hit, closest)
    found = Less(hits, missing)
    index = Where(found, hits, first)
    }}""",
    "Nearest": f"""<count> (reference, queries) => (index) {{ {_CONSTANTS}
    exact_width = Constant<value_ints = [{EXACT_CHANNELS}]>()
    width = Shape<start = 2>(reference)
    narrow = LessOrEqual(width, exact_width)
    distances = If(narrow) <then_branch = by_channel () => (float[?, ?, ?] squares) {{
        pads = Constant<value_ints = [0, 0, 0, 0, 0, {EXACT_CHANNELS}]>()
        long_reference = Pad(reference, pads)
        long_queries = Pad(queries, pads)
        padded_reference = Slice(long_reference, at0, exact_width, at2)
        padded_queries = Slice(long_queries, at0, exact_width, at2)
        {_squared_distances("padded_reference", "padded_queries", EXACT_CHANNELS)}
    }}, else_branch = by_product () => (float[?, ?, ?] scores) {{
        across = Transpose<perm = [0, 2, 1]>(reference)
        lengths = ReduceSumSquare(across, at1)
        doubled = Add(queries, queries)
        products = MatMul(doubled, across)
        scores = Sub(lengths, products)
    }}>
    {_smallest("distances", "reference")}
    index = Gather<axis = 2>(places, slots)
    }}""",
    "Group": """(features, index) => (grouped) {
    last = Constant<value_ints = [-1]>()
    address = Unsqueeze(index, last)
    grouped = GatherND<batch_dims = 1>(features, address)
    }""",
    "Interpolate": f"""(fine_xyz, coarse_xyz, coarse_features) => (features) {{ {_CONSTANTS}
    index = {DOMAIN}.Nearest<count = 3>(coarse_xyz, fine_xyz)
    corners = {DOMAIN}.Group(coarse_xyz, index)
    centres = Unsqueeze(fine_xyz, at2)
    offsets = Sub(corners, centres)
    squares = ReduceSumSquare(offsets, last)
    floor = Constant<value_float = {WEIGHT_FLOOR:.1e}>()
    floored = Add(squares, floor)
    weights = Reciprocal(floored)
    total = ReduceSum(weights, at2)
    shares = Div(weights, total)
    grouped = {DOMAIN}.Group(coarse_features, index)
    parts = Mul(grouped, shares)
    features = ReduceSum<keepdims = 0>(parts, at2)
    }}""",
    # With q = p - p_i, the squared distance from p_i + x is |x|^2 + min over q of (|q|^2 - 2 q.x): one small product
    # for each point. The terms nearly cancel close to the surface, hence double precision. The loop's condition is
    # spelled out, since tools drop an empty last input and ONNX Runtime then refuses the node.
    "DistanceField": f"""(xyz, offsets) => (field) {{ {_CONSTANTS}
    cloud = Cast<to = 11>(xyz)
    places = Cast<to = 11>(offsets)
    doubled = Add(places, places)
    negated = Neg(doubled)
    pads = Constant<value_ints = [0, 0, 0, 1]>()
    unit = Constant<value = double {{1}}>()
    lifted_places = Pad(negated, pads, unit)
    columns = Transpose<perm = [1, 0]>(lifted_places)
    size_row = Shape<start = 1, end = 2>(xyz)
    size = Squeeze(size_row)
    always = Constant<value = bool {{1}}>()
    by_point = Loop(size, always) <body = around (
        int64 point, bool going
    ) => (bool still_going, double[?, ?] least) {{
        still_going = Identity(going)
        address = Unsqueeze(point, at0)
        centre = Gather<axis = 1>(cloud, address)
        others = Sub(cloud, centre)
        other_lengths = ReduceSumSquare(others, at2)
        lifted = Concat<axis = 2>(others, other_lengths)
        scores = MatMul(lifted, columns)
        least = ReduceMin<keepdims = 0>(scores, at1)
    }}>
    by_cloud = Transpose<perm = [1, 0, 2]>(by_point)
    lengths = ReduceSumSquare<keepdims = 0>(places, at1)
    double_squares = Add(by_cloud, lengths)
    squares = Cast<to = 1>(double_squares)
    clamped = Relu(squares)
    field = Sqrt(clamped)
    }}""",
    **{name: text.replace("{", f"{{ {_CONSTANTS}", 1) for name, text in voxels_onnx.FUNCTIONS.items()},
}


def add_functions(model: onnx.ModelProto) -> None:
    """Give every geometry node in the model, which must use opset 18 or later, its body in standard operators."""
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    used = {node.op_type for node in model.graph.node if node.domain == DOMAIN}
    used |= {callee for caller in used for callee in re.findall(rf"{DOMAIN}\.(\w+)", _FUNCTIONS.get(caller, ""))}
    used -= {function.name for function in model.functions if function.domain == DOMAIN}
    header = f'<domain: "{DOMAIN}", opset_import: ["": {opset}, "{DOMAIN}": {VERSION}]>'
    model.functions.extend(
        onnx.parser.parse_function(f"{header} {name} {text}") for name, text in _FUNCTIONS.items() if name in used
    )
