"""The FP8 number formats."""

from typing import NamedTuple

import numpy as np

from unifops.plugin import Framework, HostArray

NAN_CODE = 0x7F
SMALLEST_SCALE = 2.0**-126
E8M0_BIAS = 127


class Format(NamedTuple):
    """`overflow_code` is the first code past the largest number: infinity, or NaN in a format without one."""

    name: str
    dtype: str
    mantissa_bits: int
    bias: int
    largest: float
    overflow_code: int

    def values(self) -> HostArray:
        """What each of the 256 codes is worth, in float32."""
        exponents, fractions = np.divmod(np.arange(128) / (1 << self.mantissa_bits), 1)
        values = np.where(exponents > 0, 1 + fractions, 2 * fractions) * 2.0 ** (exponents - self.bias)
        values[self.overflow_code] = np.inf
        values[min(self.overflow_code + 1, NAN_CODE) :] = np.nan
        return np.concatenate((values, -values)).astype(np.float32)

    def code_dtype(self, framework: Framework) -> str:
        return self.dtype if self.dtype in framework.dtypes else "uint8"


E4M3 = Format("e4m3", "float8_e4m3fn", mantissa_bits=3, bias=7, largest=448.0, overflow_code=NAN_CODE)
E5M2 = Format("e5m2", "float8_e5m2", mantissa_bits=2, bias=15, largest=57344.0, overflow_code=0x7C)
FORMATS = {each.name: each for each in (E4M3, E5M2)}
