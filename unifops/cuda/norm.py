from unifops.arguments import Norm
from unifops.cuda.launch import launch, power_of_two, tiles
from unifops.cuda.memory import empty, merged
from unifops.plugin import Array, Call

_TILE = 4096


def rms_norm(call: Call, args: Norm) -> Array:
    x, gate = merged(call, args.x, 1), None if args.gate is None else merged(call, args.gate, 1)
    out, (count, width) = empty(call, args.x.shape, call.dtype), x.shape
    columns = min(power_of_two(width), _TILE)
    rows = max(1, _TILE // 2 // columns)
    launch(
        call, "norm.rms_norm", (tiles(count, rows),), x, args.weight, gate, merged(call, out, 1), count, args.offset,
        args.eps, width=width, tile_rows=rows, tile_columns=columns, num_warps=8,
    )  # fmt: skip
    return out
