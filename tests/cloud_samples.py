"""Small clouds, and the headers of files that hold them."""

import numpy as np

RANDOM = np.random.default_rng(0)
XYZ = (RANDOM.integers(-999, 999, (50, 3)) / 8).astype(np.float32)
RGB = RANDOM.integers(0, 256, (50, 3), np.uint8)
NORMALS = np.eye(3, dtype=np.float32)[RANDOM.integers(0, 3, 50)]
INTENSITY = RANDOM.integers(0, 100, 50).astype(np.float32)
SQUARE = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 2]], float)
SQUARE_LINES = [" ".join(map(str, row)) for row in SQUARE]
SQUARE_FACES = [[0, 1, 2], [0, 2, 3], [0, 1, 4]]


def written(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def ply_header(encoding, count, *more):
    lines = ["ply", f"format {encoding} 1.0", f"element vertex {count}", *(f"property float {a}" for a in "xyz"), *more]
    return "\n".join([*lines, "end_header\n"]).encode()


def pcd_header(count, encoding, fields="x y z", size="4 4 4", kind="F F F", counts="1 1 1"):
    lines = f"FIELDS {fields}\nSIZE {size}\nTYPE {kind}\nCOUNT {counts}\nWIDTH {count}\nHEIGHT 1\nPOINTS {count}\n"
    return f"VERSION .7\n{lines}DATA {encoding}\n".encode()
