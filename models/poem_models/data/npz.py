"""NAME_train.npz, NAME_val.npz and NAME_test.npz."""

import re
from pathlib import Path

import numpy as np

from poem_models.data.source import Source, describe, uniform
from poem_models.data.split import Split
from poem_runtime.description import Preprocessing


def find(path: Path) -> Source | None:
    match = re.fullmatch(r"(.*)_(train|val|test)\.npz", path.name)
    if not match:
        return None
    name = match[1]
    files = {s: f for s in ("train", "val", "test") if (f := path.with_name(f"{name}_{s}.npz")).exists()}

    def read(split: str, wanted: Preprocessing) -> Split:
        with np.load(files[split]) as arrays:
            offsets = arrays["part_offsets"].tolist() if "parts" in arrays else None
            description = describe(name, arrays["class_names"].tolist(), "y" if offsets else "z", offsets)
            return uniform(arrays["points"], arrays["labels"], arrays.get("parts"), description, wanted)

    return Source(tuple(files), read, match[2])
