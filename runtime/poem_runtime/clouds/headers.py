"""What the names of a table's columns mean."""

import re
from collections.abc import Sequence

from poem_runtime.clouds.cloud import FIELD_NAMES
from poem_runtime.errors import PoemError

CHANNEL_NAMES = {name for spellings in FIELD_NAMES.values() for spelling in spellings for name in spelling}
PLACE = r"(?:\w+_)?(?:p|pt|pos|position|points?|coords?|coordinates?|xyz|vertex|location|cartesian|world|global|utm)"
NOT_A_PLACE = r"(?!err|std|sig|var|dev|norm|dir|vel|acc|rot|min|max)"
SURVEY_NAMES = (
    ("easting", "east", "e"),
    ("northing", "north", "n"),
    ("elevation", "elev", "height", "altitude", "alt", "h", "up", "u"),
)
# For each axis, patterns from the surest to the least sure: x, then pos_x, Points:0, X1 or x_m, then easting.
AXIS_NAMES = [
    [
        re.compile(pattern)
        for pattern in (
            axis,
            rf"{PLACE}_?{axis}|(?:points|position|coords|xyz)_?{number}|{axis}(?:\d|coord\w*|pos|_{NOT_A_PLACE}\w+)",
            *(rf"{name}(?:_(?:m|ft|utm))?" for name in SURVEY_NAMES[number]),
        )
    ]
    for number, axis in enumerate("xyz")
]
DEGREES = re.compile(r"(?:lat|latitude|lon|long|lng|longitude)(?:_\w+)?")
OTHER_NAMES = re.compile(
    r"(?:\w*_|point|pt)?(?:id|index|no|nr|t|time|timestamp|range|distance|azimuth|theta|phi|ring|label|class)(?:_\w+)?"
)


def plain_name(name: str) -> str:
    return re.sub(r"\W+", "_", name.lower()).strip("_")


def find_axes(names: Sequence[str]) -> list[list[int]]:
    """For x, y and z, the columns with the surest kind of name for it."""
    found = []
    for patterns in AXIS_NAMES:
        matches = ([at for at, name in enumerate(names) if pattern.fullmatch(name)] for pattern in patterns)
        found.append(next(filter(None, matches), []))
    return found


def is_known(name: str) -> bool:
    """Whether a word is one that heads columns, as opposed to a word of a title."""
    return (
        any(find_axes([name])) or name in CHANNEL_NAMES or bool(DEGREES.fullmatch(name) or OTHER_NAMES.fullmatch(name))
    )


def is_numbered(names: Sequence[str]) -> bool:
    """Whether the names only count the columns, as V1, V2 and V3 or Column1, Column2 and Column3 do."""
    return all(name[-1:].isdecimal() for name in names) and len({name.rstrip("0123456789") for name in names}) == 1


def named_columns(names: Sequence[str], axes: Sequence[str] = ()) -> dict[str, int]:
    """The columns of x, y and z and of the channels. `axes` are the names of the three, if the user has given them."""
    found = [[at for at, name in enumerate(names) if name == axis] for axis in axes] or find_axes(names)
    for axis, columns in zip("xyz", found, strict=True):
        if len(columns) == 1:
            continue
        if not columns and any(map(DEGREES.fullmatch, names)):
            raise PoemError(
                "latitude and longitude are degrees, not lengths; project them to metres, "
                "or if they are in metres give their names as x, y and z with --columns X,Y,Z"
            )
        listed = ", ".join(names[at] for at in columns or range(len(names)))[:120]
        problem = f"more than one column for {axis}: {listed}" if columns else f"no column {axis} among {listed}"
        raise PoemError(f"the header has {problem}; give the names of the coordinates with --columns X,Y,Z")
    channels = {name: names.index(name) for name in names if name in CHANNEL_NAMES}
    return {axis: columns[0] for axis, columns in zip("xyz", found, strict=True)} | channels
