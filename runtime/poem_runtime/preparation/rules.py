"""The numbers that define the input pipeline. The kernels and their NumPy meaning both read them from here."""

# The types that a field of a sensor's record may have. They are numbered from 1, as ROS's PointField numbers them.
FIELD_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "float64")

# A coordinate beyond this is a sensor's mark for a missing return, as NaN is. Nothing below it can overflow.
LARGEST_VALUE = 1e30
# Several points at (0, 0, 0) are missing returns once they are over one in this many of the points.
ZEROS_ONE_IN = 100

# A point's key: for each of its numbers as a double, key = fold((key ^ bits) * MIX), where fold(k) = k ^ k >> 32, and
# then key * FINISH, all modulo 2**64. The multipliers are 2**64 times the fractions of the golden ratio and of root 3.
KEY_START = 1
KEY_MIX = 0x9E3779B97F4A7C15
KEY_FINISH = 0xBB67AE8584CAA73B

# Sums run in this many lanes, which are then added by halves, so that every machine rounds them alike.
SUM_LANES = 8

# Strays are the few points beyond a gap in the distances from the mean. Among n points, the gap is a ratio of more
# than STRAY_GAP + STRAY_GAP_IF_FEW / n, since sparse samples have wider gaps of their own. That touches 0.1% of
# ModelNet40's training shapes, and takes up to six detached returns from 1% of Sydney's training scans.
STRAY_GAP = 1.25
STRAY_GAP_IF_FEW = 24.0
# They number at most one in 50, or 5 if that is more, but never over one in 16.
STRAYS_ONE_IN = 50
STRAYS_ALLOWED = 5
STRAYS_NEVER_ONE_IN = 16

# With no normalisation, a cloud this many radii from the origin is centred all the same: float32 would have only
# 2,048 steps to a radius there.
FAR_RADII = 4096.0

# Colours come as fractions, bytes or 16-bit numbers. The range that holds most of a sample's values is their unit.
COLOR_UNITS = (1.0, 255.0, 65535.0)

# Map coordinates are rounded to this many steps a metre. Within twice SCENE_RADIUS of an origin float32 then holds them
# exactly, so a point has the same place in every tile that it falls in.
STEPS_A_METRE = 1024
SCENE_RADIUS = 8000.0
FARTHEST_PLACE = 1e9  # metres; anything on Earth, in any projection, is nearer
FARTHEST_CELL = 2**30 - 2
# A scan no wider than this many blocks is one block, wherever the grid's lines fall.
UNCUT_BLOCKS = 1.25
# A scene's confidence is the mean over at most this many points, evenly spaced.
POINTS_JUDGED = 1024

# Points of one label form an object where their cells, seen from above, touch. Boxes try this many headings in a
# quarter turn.
OBJECT_CELL = 0.3
LEAST_OBJECT_POINTS = 10
HEADINGS = 32
