"""RMS normalisation. A row that fits a tile is read once; a longer one is read again, from the cache."""

import triton
import triton.language as tl

from unifops.cuda.kernels.language import at, load, sigmoid, store


@triton.jit
def rms_norm(
    x, weight, gate, out, count, offset, eps, width: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr
):
    rows = (tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows))[:, None]
    lanes = tl.arange(0, tile_columns)[None, :]
    values = load(at(x, rows, lanes), (rows < count) & (lanes < width))
    squares = values * values
    for first in range(tile_columns, width, tile_columns):
        more = load(at(x, rows, first + lanes), (rows < count) & (first + lanes < width))
        squares += more * more
    factor = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
    for first in range(0, width, tile_columns):
        columns = first + lanes
        inside = (rows < count) & (columns < width)
        if width > tile_columns:
            values = load(at(x, rows, columns), inside)
        result = values * factor * (load(at(weight, columns), columns < width) + offset)
        if gate is not None:
            gates = load(at(gate, rows, columns), inside)
            result *= gates * sigmoid(gates)
        store(at(out, rows, columns), result, inside)
