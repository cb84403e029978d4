"""The arrays that the suite works with, and the precision that the ops promise for them."""

from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names "bfloat16" and "float8_*")
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]


def accumulator(dtype: DTypeLike) -> np.dtype[Any]:
    """The dtype of sums and recurrent state, for input of ``dtype``."""
    return np.dtype("float64" if np.dtype(dtype) == np.float64 else "float32")
