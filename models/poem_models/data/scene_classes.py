"""The classes that standards and benchmarks define for scenes, by their codes."""

# The standard classes of LAS 1.4.
ASPRS_NAMES = {
    0: "never classified",
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    9: "water",
    10: "rail",
    11: "road surface",
    13: "wire guard",
    14: "wire conductor",
    15: "transmission tower",
    16: "wire connector",
    17: "bridge deck",
    18: "high noise",
}

# The 19 classes of SemanticKITTI's single-scan benchmark, under the codes of its .label files.
KITTI_NAMES = {
    10: "car",
    11: "bicycle",
    15: "motorcycle",
    18: "truck",
    20: "other vehicle",
    30: "person",
    31: "bicyclist",
    32: "motorcyclist",
    40: "road",
    44: "parking",
    48: "sidewalk",
    49: "other ground",
    50: "building",
    51: "fence",
    70: "vegetation",
    71: "trunk",
    72: "terrain",
    80: "pole",
    81: "traffic sign",
}
# Buses, vehicles on rails and lane markings, then everything that moves.
KITTI_MERGED = {13: 20, 16: 20, 60: 40, 252: 10, 253: 31, 254: 30, 255: 32, 256: 20, 257: 20, 258: 18, 259: 20}
KITTI_IGNORED = (0, 1, 52, 99)  # unlabelled, outlier, other structure and other object
KITTI_SCORED_SEQUENCE = "08"  # the benchmark keeps the labels of its test sequences to itself

S3DIS = tuple("ceiling floor wall beam column window door table chair sofa bookcase board clutter".split())  # noqa: SIM905
S3DIS_SCORED_AREA = "area_5"
