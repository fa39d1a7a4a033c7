"""The bodies of the voxel operators in standard ONNX. `geometry_onnx` gives them their constants and adds them."""

from poem_runtime.preparation.voxels import FARTHEST_CELL, KEY_STRIDES, STENCIL, Term, shape_features

_KEY_STEPS = [sum(step * stride for step, stride in zip(place, KEY_STRIDES, strict=True)) for place in STENCIL]

# ScatterND would be shorter, but ONNX Runtime's threads race where its indices repeat.
_SCATTERING = """
    channels = Shape<start = 2>(x)
    leading = Shape(keys)
    shape = Concat<axis = 0>(leading, channels)
    column = Unsqueeze(index, at2)
    rows = Shape(x)
    places = Expand(column, rows)
"""


def _extreme(reduction: str, start: str) -> str:
    return f"""(x, index, keys) => (pooled) {{ {_SCATTERING}
    empty = ConstantOfShape<value = float[1] {{{start}}}>(shape)
    pooled = ScatterElements<axis = 1, reduction = "{reduction}">(empty, places, x)
    }}"""


def _local_shape() -> str:
    lines: list[str] = []

    def write(operator: str, *operands: str | float) -> str:
        names = [x if isinstance(x, str) else write(f"Constant<value = double {{{x:.17e}}}>") for x in operands]
        lines.append(f"step{len(lines)} = {operator}({', '.join(names)})")
        return f"step{len(lines) - 1}"

    def over_neighbours(how: str, values: Term) -> Term:
        return Term(write(f"Reduce{how}<keepdims = 0>", values.value, "at2"), write)

    x, y, z = (Term(name, write) for name in ("dx", "dy", "dz"))
    sums = [over_neighbours("Sum", values) for values in (x, y, z, x * x, y * y, z * z, x * y, x * z, y * z)]
    extremes = over_neighbours("Min", z), over_neighbours("Max", z)
    features = shape_features(Term("others", write) + 1, sums[:3], sums[3:], *extremes)
    steps = "\n".join(lines)
    return f"""<scale> (xyz, index) => (features) {{
    precise = Cast<to = 11>(xyz)
    cloud = Squeeze(precise, at0)
    points = Gather(cloud, index)
    centres = Slice(points, at0, at1, at2)
    away = Sub(points, centres)
    scale = Constant<value_float: float = @scale>()
    factor = Cast<to = 11>(scale)
    offsets = Mul(away, factor)
    dx, dy, dz = Split<axis = 3, num_outputs = 3>(offsets)
    own = Slice(index, at0, at1, at2)
    is_padding = Equal(index, own)
    is_other = Not(is_padding)
    ones = Cast<to = 11>(is_other)
    others = ReduceSum(ones, at2)
    {steps}
    joined = Concat<axis = 2>({", ".join(feature.value for feature in features)})
    features = Cast<to = 1>(joined)
    }}"""


FUNCTIONS = {
    "Cells": f"""<scales> (xyz) => (index, keys) {{
    three = Constant<value_ints = [3]>()
    place = Slice(xyz, at0, three, at2)
    scales = Constant<value_floats: floats = @scales>()
    scaled = Mul(place, scales)
    highest = Constant<value_float = {FARTHEST_CELL}.0>()
    lowest = Neg(highest)
    is_above = Greater(scaled, lowest)
    above = Where(is_above, scaled, lowest)
    inside = Min(above, highest)
    floors = Floor(inside)
    whole = Cast<to = 7>(floors)
    strides = Constant<value_ints = {list(KEY_STRIDES)}>()
    terms = Mul(whole, strides)
    x, y, z = Split<axis = 2, num_outputs = 3>(terms)
    level = Add(x, y)
    each = Add(level, z)
    distinct, firsts, numbers = Unique(each)
    index = Unsqueeze(numbers, at0)
    keys = Unsqueeze(distinct, at0)
    }}""",
    "CellCount": """<scales> (xyz) => (count) {
    index, keys = poem.Cells<scales: floats = @scales>(xyz)
    count = Size(keys)
    }""",
    # Unique gives a wanted key the same number as the cell that has it, and a table leads from the number to the cell.
    "GridNeighbours": f"""<count> (index, keys) => (neighbours) {{
    steps = Constant<value_ints = {_KEY_STEPS}>()
    column = Transpose(keys)
    wanted = Add(column, steps)
    distinct, firsts, flat = Unique(wanted)
    shape = Shape(wanted)
    numbers = Reshape(flat, shape)
    own_numbers = Gather<axis = 1>(numbers, zero)
    total = Size(keys)
    cells = Range(zero, total, one)
    size = Shape(distinct)
    nothing = ConstantOfShape<value = int64[1] {{-1}}>(size)
    table = ScatterElements(nothing, own_numbers, cells)
    found = Gather(table, numbers)
    is_missing = Less(found, zero)
    own = Unsqueeze(cells, at1)
    padded = Where(is_missing, own, found)
    lateness = Cast<to = 1>(is_missing)
    count = Constant<value_int: int = @count>()
    kept = Unsqueeze(count, at0)
    unused, order = TopK<largest = 0>(lateness, kept)
    lists = GatherElements<axis = 1>(padded, order)
    neighbours = Unsqueeze(lists, at0)
    }}""",
    "CellMax": _extreme("max", "-inf"),
    "CellMin": _extreme("min", "inf"),
    "CellMean": f"""<step> (x, index, keys) => (pooled) {{ {_SCATTERING}
    empty = ConstantOfShape<value = double[1] {{0}}>(shape)
    precise = Cast<to = 11>(x)
    sums = ScatterElements<axis = 1, reduction = "add">(empty, places, precise)
    ones = ConstantOfShape<value = double[1] {{1}}>(rows)
    counts = ScatterElements<axis = 1, reduction = "add">(empty, places, ones)
    means = Div(sums, counts)
    single_step = Constant<value_float: float = @step>()
    step = Cast<to = 11>(single_step)
    steps = Div(means, step)
    whole = Floor(steps)
    rounded = Mul(whole, step)
    has_step = Cast<to = 9>(step)
    unrounded = Cast<to = 1>(means)
    stepped = Cast<to = 1>(rounded)
    pooled = Where(has_step, stepped, unrounded)
    }}""",
    "LocalShape": _local_shape(),
}
