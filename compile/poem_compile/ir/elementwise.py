"""The row graph's elementwise operators, defined by NumPy on float32.

Passes evaluate these to fold thresholds. Kernels round every arithmetic step in the same way (they never fuse a
multiply with an add), and approximate the transcendental functions to a few units in the last place.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float32]

ELEMENTWISE: dict[str, Callable[..., Reals]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "PRelu": lambda x, slope: np.where(x > 0, x, x * slope),
    "Greater": lambda a, b: (a > b).astype(np.float32),
    "GreaterOrEqual": lambda a, b: (a >= b).astype(np.float32),
    "Equal": lambda a, b: (a == b).astype(np.float32),
    "Where": lambda condition, a, b: np.asarray(np.where(condition != 0, a, b)),
}
ARITY = {
    name: function.nin if isinstance(function, np.ufunc) else function.__code__.co_argcount
    for name, function in ELEMENTWISE.items()
}
