"""The scales of a data set's channels, which a model then keeps."""

from dataclasses import replace

import numpy as np

from poem_models.data.scans import Scans, naming
from poem_runtime.format.description import Preprocessing
from poem_runtime.preparation.pipeline import color_unit, prepare
from poem_runtime.preparation.tables import surface_of, table_of

CLOUDS = 64
BRIGHT_QUANTILE = 0.99


def channel_scales(scans: Scans, steps: Preprocessing) -> tuple[float, ...]:
    """Colours have their unit. Intensity has the least power of two that covers all but its brightest points."""
    unscaled = replace(steps, scales=(), frame="none")
    samples = []
    for recorded in scans.select(np.unique(np.linspace(0, len(scans) - 1, CLOUDS).astype(int))):
        cloud, _ = recorded.read()
        with naming(recorded):
            table = table_of(surface_of(cloud, steps.points), steps)
            samples.append(prepare(table, unscaled, organised=cloud.organised).inputs)
    values = np.concatenate(samples)

    def scale(channel: str) -> float:
        found = values[:, steps.columns(channel)]
        if channel == "colors":
            return color_unit(found, 1.0)
        if channel == "intensity" and found.any():
            return float(2 ** np.ceil(np.log2(np.quantile(abs(found[found != 0]), BRIGHT_QUANTILE))))
        return 1.0

    return tuple(map(scale, steps.channels))
