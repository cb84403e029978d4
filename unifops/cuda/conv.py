from typing import NamedTuple

from unifops.arguments import Conv
from unifops.cuda.launch import TokenView, gpu, launch, power_of_two, tile_count, tiles, token_view, typical_time
from unifops.cuda.memory import empty, reclaimed, unchanged, zeros
from unifops.plugin import Array, Call

_TILE_CHANNELS = 512
"""Four for each of 128 threads. A thread loads its own taps, which for more channels would take as long as the data."""
_RUN, _GRADIENT_RUN = 16, 8
_TAPS = 4


class Plan(NamedTuple):
    """The constants that a kernel is compiled for. A tile is `rows` runs of `run` tokens, by `columns` channels.

    Attributes:
        blocks: The tiles that it takes to cover the channels.
        taps: How many of the taps are unrolled.
        slots: How many of the state's are moved at once.
        mirrored: Take the taps newest first.
    """

    channels: int
    width: int
    dilation: int
    history: int
    silu: bool
    rows: int
    run: int
    columns: int
    blocks: int
    taps: int
    slots: int
    in_place: bool = False
    mirrored: bool = False


def causal_conv1d(call: Call, args: Conv) -> tuple[Array, Array]:
    x, weight, bias, state, _, _, tokens, donate = args
    plan = _plan(args, _RUN)
    state_shape = tokens.sequences, plan.history, plan.channels
    if not (tokens.time and tokens.sequences):
        return zeros(call, x.shape, call.dtype), unchanged(call, state, donate, state_shape, call.dtype)
    first_tile_has_the_state = min(plan.history, tokens.time) <= plan.rows * plan.run
    if donate and first_tile_has_the_state and (new_state := reclaimed(call, state, x, weight, bias)) is not None:
        args, plan = args._replace(state=new_state), plan._replace(in_place=True)
    else:
        new_state = empty(call, state_shape, call.dtype)
    return _convolve(call, args, token_view(call, tokens), plan, None, new_state), new_state


def backward(call: Call, args: Conv, cotangents: tuple[Array | None, ...], wanted: frozenset[str]) -> dict[str, Array]:
    (slopes, state_cotangent), tokens, xp = cotangents, args.tokens, call.framework.xp
    if 0 in (*args.x.shape, tokens.sequences):
        return {}
    view, plan, found = token_view(call, tokens), _plan(args, _GRADIENT_RUN), {}
    if slopes is None:
        slopes = zeros(call, args.x.shape, call.dtype)
    elif args.silu:
        slopes = _convolve(call, args, view, _plan(args, _RUN), slopes, None)
    count = tile_count(tokens, plan.rows * plan.run)
    if wanted & {"x", "state"}:
        found["x"] = empty(call, args.x.shape, call.dtype)
        if "state" in wanted:
            found["state"] = empty(call, (tokens.sequences, plan.history, plan.channels), call.dtype)
        launch(
            call, "conv_gradients.of_inputs", (count * plan.blocks,), args.weight, slopes, state_cotangent, found["x"],
            found.get("state"), view, tokens.batch, plan=plan._replace(mirrored=True),
        )  # fmt: skip
    if wanted & {"weight", "bias"}:
        per_share = plan.blocks * tiles(plan.width, plan.taps)
        shares = min(count, tiles(8 * gpu(call).processors, per_share))
        parts = empty(call, (shares, plan.width + 1, plan.channels), "float32")
        launch(
            call, "conv_gradients.of_weights", (shares * per_share,), args.x, args.state, slopes, parts, view, count,
            shares, plan=plan,
        )  # fmt: skip
        totals = xp.sum(parts, axis=0)
        found["weight"] = xp.astype(totals[:-1].mT, args.weight.dtype)
        if args.bias is not None:
            found["bias"] = xp.astype(totals[-1], args.bias.dtype)
    return found


def _convolve(
    call: Call, args: Conv, view: TokenView, plan: Plan, cotangent: Array | None, new_state: Array | None
) -> Array:
    out, programs = empty(call, args.x.shape, call.dtype), tile_count(args.tokens, plan.rows * plan.run) * plan.blocks
    launch(call, "conv.convolve", (programs,), *args[:4], cotangent, out, new_state, view, args.tokens.batch, plan=plan)
    return out


def _plan(args: Conv, longest_run: int) -> Plan:
    (channels, width), tokens = args.weight.shape, args.tokens
    history = (width - 1) * args.dilation
    # Packed sequences may be of any length, and a state is only updated in place by a tile that holds the history.
    length = power_of_two(max(typical_time(tokens), history) if tokens.packed else tokens.time)
    columns = min(power_of_two(channels), _TILE_CHANNELS)
    run = min(length, longest_run) if args.dilation == 1 else 1
    rows = min(length, longest_run * _TILE_CHANNELS // columns, 128) // run
    return Plan(
        channels, width, args.dilation, history, args.silu, rows, run, columns, tiles(channels, columns),
        taps=min(width, _TAPS), slots=min(power_of_two(history), 4 * _TILE_CHANNELS // columns),
    )  # fmt: skip
