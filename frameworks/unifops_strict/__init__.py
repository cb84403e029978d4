"""The array-api-strict plugin, which proves that the reference needs nothing beyond the standard."""

from collections.abc import Callable, Sequence
from typing import Any

import array_api_strict
import numpy as np

from unifops.plugin import DTYPES, Array, Call, Framework, HostArray


class Strict(Framework):
    name = "array_api_strict"
    version = array_api_strict.__version__
    xp = array_api_strict
    dtypes = {name: getattr(array_api_strict, name) for name in DTYPES if hasattr(array_api_strict, name)}  # noqa: RUF012
    cpu = array_api_strict.Device()

    def owns(self, cls: type) -> bool:
        return cls is type(self.xp.empty(0))

    def describe(self, arrays: Sequence[Array]) -> tuple[str, bool, bool]:
        return next((str(array.device) for array in arrays if array.device != self.cpu), "cpu"), False, False

    def from_numpy(self, array: HostArray, device: Any = None) -> Array:
        return self.xp.asarray(array, device=device)

    def to_numpy(self, array: Array) -> HostArray:
        return np.from_dlpack(array.to_device(self.cpu))

    def has_float64(self, device: Any) -> bool:
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=device)

    def evaluate(self, maths: Callable[[Call, Any], Any], call: Call, arguments: Any) -> Any:
        with np.errstate(all="ignore"):
            return maths(call, arguments)
