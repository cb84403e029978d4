from typing import NamedTuple

from unifops.arguments import Delta
from unifops.cuda.launch import TokenView, View, gpu, launch, power_of_two, tile_count, tiles, token_view, view_of
from unifops.cuda.memory import empty, reclaimed, unchanged, zeros
from unifops.padding import Tokens
from unifops.plugin import Array, Call

_MOST_STEPS, _MOST_PACKED_STEPS = 16, 4
"""Longer sequences go in chunks. Of packed ones only the mean length is known, so they get less leeway."""
_MOST_CHANNELS = 256
"""A chunk of longer keys outgrows shared memory, so they always go a token at a time."""
_STEP_TILE = 4096
_FACTORS = 6


class Plan(NamedTuple):
    """The constants that a kernel is compiled for.

    Attributes:
        group: Value heads per key head.
        channels: The power of two that holds `key_dim`.
        columns: How many of the state's a program has. It takes `blocks` programs to cover a head.
        chunk: Tokens per chunk, which is `2 ** levels`.
        slab: How many channels are taken at once where they need not all be.
        pieces: The bfloat16 pieces kept of a factor whose errors do not grow by cancellation within a chunk.
        stages: How many chunks a sweep has in flight.
    """

    heads: int
    group: int
    key_dim: int
    value_dim: int
    gate_is_log: bool
    per_channel: bool
    qk_l2norm: bool
    channels: int
    columns: int
    blocks: int
    chunk: int = 1
    levels: int = 0
    slab: int = 0
    pieces: int = 0
    stages: int = 1
    in_place: bool = False


class Inputs(NamedTuple):
    q: View
    k: View
    v: View
    beta: View
    gate: View | None
    scale: float
    tokens: TokenView


class Chunks(NamedTuple):
    """What `delta_chunks.prepare` leaves for each chunk and head: M, P, lines of factors, and the whole decay.

    With a decay per channel there are also k D, q D and k E.
    """

    solved: View
    reads: View
    factors: View
    decays: View
    recallers: View | None
    readers: View | None
    writers: View | None


class Trail(NamedTuple):
    """What the sweeps leave for each chunk and head in the backward pass."""

    states: View
    d_states: View
    errors: View
    d_writes: View


class Shares(NamedTuple):
    """Terms of gradients that several programs give: one per value head for q and k, one per slab for a decay."""

    q: View
    k: View
    decays: View | None


def gated_delta(call: Call, args: Delta) -> tuple[Array, Array]:
    tokens, state = args.tokens, args.state
    if not (tokens.time and tokens.sequences):
        return zeros(call, args.v.shape, call.dtype), unchanged(call, state, args.donate, _states(args), "float32")
    plan = _chunk_plan(call, args) if _goes_in_chunks(args) else _step_plan(args)
    if args.donate and (final := reclaimed(call, state, *args[:5])) is not None:
        state, plan = final, plan._replace(in_place=True)
    else:
        final = empty(call, _states(args), "float32")
    inputs, out, grid = _inputs(call, args), empty(call, args.v.shape, call.dtype), _sweep_grid(tokens, plan)
    if plan.chunk == 1:
        launch(call, "delta_steps.step", grid, inputs, state, out, final, tokens.batch, plan=plan)
    else:
        chunks = _prepared(call, inputs, tile_count(tokens, plan.chunk), plan)
        launch(call, "delta_sweeps.forward", grid, inputs, chunks, state, out, final, tokens.batch, plan=plan)
    return out, final


def backward(call: Call, args: Delta, cotangents: tuple[Array | None, ...], wanted: frozenset[str]) -> dict[str, Array]:
    (d_out, d_final), tokens = cotangents, args.tokens
    if 0 in (*args.v.shape, tokens.sequences) or args.k.shape[3] > _MOST_CHANNELS:
        return {}
    d_out = zeros(call, args.v.shape, call.dtype) if d_out is None else d_out
    plan, inputs, found = _chunk_plan(call, args), _inputs(call, args), _blank_gradients(call, args, wanted)
    count, grid, slabs = tile_count(tokens, plan.chunk), _sweep_grid(tokens, plan), plan.channels // plan.slab

    def scratch(*shape: int) -> View:
        return _scratch(call, count, plan, *shape)

    states, lines = (plan.key_dim, plan.value_dim), (plan.chunk, plan.blocks * plan.columns)
    trail = Trail(scratch(*states), scratch(*states), scratch(*lines), scratch(*lines))
    of_decays = scratch(plan.chunk, slabs + 1) if "gate" in wanted and not plan.per_channel else None
    shares = Shares(scratch(plan.chunk, plan.channels), scratch(plan.chunk, plan.channels), of_decays)
    chunks, d_gate = _prepared(call, inputs, count, plan), found.get("gate")
    launch(call, "delta_sweeps.retrace", grid, inputs, chunks, args.state, trail, plan=plan)
    launch(
        call, "delta_sweeps.backward", grid, inputs, chunks, d_out, d_final, trail, found["v"], found.get("state"),
        tokens.batch, plan=plan,
    )  # fmt: skip
    common, programs = (inputs, chunks, trail, d_out, shares), count * plan.heads
    launch(call, "delta_gradients.of_pairs", (programs,), *common, found["beta"], plan=plan)
    launch(call, "delta_gradients.of_keys", (programs * slabs,), *common, d_gate, plan=plan)
    grid = programs // plan.group, plan.chunk // 16
    launch(call, "delta_gradients.add_shares", grid, inputs, shares, found["q"], found["k"], d_gate, plan=plan)
    return found


def _blank_gradients(call: Call, args: Delta, wanted: frozenset[str]) -> dict[str, Array]:
    """Only the sweep clears the padding in what it writes."""
    found = {}
    for name in {"q", "k", "v", "beta"} | (wanted & {"gate", "state"}):
        given, written = getattr(args, name), args.tokens.starts is None or name in ("v", "state")
        found[name] = (empty if written else zeros)(call, given.shape, call.framework.dtype_names[given.dtype])
    return found


def _states(args: Delta) -> tuple[int, ...]:
    return args.tokens.sequences, args.v.shape[2], args.k.shape[3], args.v.shape[3]


def _inputs(call: Call, args: Delta) -> Inputs:
    q, k, v, beta = (view_of(call, each) for each in args[:4])
    gate = None if args.gate is None else view_of(call, args.gate)
    return Inputs(q, k, v, beta, gate, args.scale, token_view(call, args.tokens))


def _sweep_grid(tokens: Tokens, plan: Plan) -> tuple[int, ...]:
    return (tokens.sequences * plan.heads * plan.blocks,)


def _scratch(call: Call, count: int, plan: Plan, *shape: int) -> View:
    return view_of(call, empty(call, (count, plan.heads, *shape), "float32"))


def _prepared(call: Call, inputs: Inputs, count: int, plan: Plan) -> Chunks:
    square, decays = (plan.chunk, plan.chunk), (plan.channels if plan.per_channel else 1,)
    solved, reads, factors, whole = (
        _scratch(call, count, plan, *shape) for shape in (square, square, (_FACTORS, plan.chunk), decays)
    )
    decayed = (_scratch(call, count, plan, plan.chunk, plan.channels) if plan.per_channel else None for _ in range(3))
    chunks = Chunks(solved, reads, factors, whole, *decayed)
    launch(call, "delta_chunks.prepare", (count * plan.heads,), inputs, chunks, plan=plan)
    return chunks


def _mean_length(tokens: Tokens) -> int:
    """From shapes alone, since the padding may be on the device."""
    return tiles(tokens.time, tokens.sequences) if tokens.packed else tokens.time


def _goes_in_chunks(args: Delta) -> bool:
    tokens = args.tokens
    brief = tokens.time <= _MOST_STEPS or (tokens.packed and _mean_length(tokens) <= _MOST_PACKED_STEPS)
    return not brief and args.k.shape[3] <= _MOST_CHANNELS


def _plan(args: Delta, channels: int, columns: int) -> Plan:
    (_, _, key_heads, key_dim), (_, _, heads, value_dim) = args.k.shape, args.v.shape
    per_channel = args.gate is not None and args.gate.ndim == 4
    return Plan(
        heads, heads // max(key_heads, 1), key_dim, value_dim, args.gate_is_log, per_channel, args.qk_l2norm, channels,
        columns, tiles(value_dim, columns),
    )  # fmt: skip


def _step_plan(args: Delta) -> Plan:
    channels = power_of_two(args.k.shape[3])
    return _plan(args, channels, min(power_of_two(args.v.shape[3]), max(_STEP_TILE // channels, 1)))


def _chunk_plan(call: Call, args: Delta) -> Plan:
    """32 columns give 32 heads of 128 a program on nearly each of an H100's 132 multiprocessors."""
    channels = power_of_two(args.k.shape[3], 16)
    plan = _plan(args, channels, min(power_of_two(args.v.shape[3], 16), 32))
    whole_keys = call.dtype == "bfloat16" and not plan.per_channel
    chunk = min(power_of_two(_mean_length(args.tokens), 16), (8192 if whole_keys else 4096) // channels, 64)
    return plan._replace(
        chunk=chunk,
        levels=chunk.bit_length() - 1,
        slab=min(channels, 32),
        pieces=3 if call.dtype == "float32" else 2,
        stages=2 if gpu(call).shared_memory > 160 << 10 else 1,
    )
