from functools import partial
from typing import NamedTuple

from unifops.arguments import Delta
from unifops.cuda.launch import (
    TokenView,
    View,
    gpu,
    launch,
    power_of_two,
    tile_count,
    tiles,
    token_view,
    typical_time,
    view_of,
    views_of,
)
from unifops.cuda.memory import empty, reclaimed, unchanged, zeros
from unifops.padding import Tokens
from unifops.plugin import GPU, Array, Call

_MOST_STEPS, _MOST_PACKED_STEPS = 16, 4
"""Longer sequences go in chunks. Of packed ones only the mean length is known, so they get less leeway."""
_MOST_CHANNELS = 256
"""A chunk of longer keys outgrows shared memory, so they always go a token at a time."""
_STEP_TILE = 4096
"""The elements of a state that a decode step's program holds."""
_FACTORS, _ALL_PIECES = 6, 3


class Plan(NamedTuple):
    """The constants that a kernel is compiled for.

    Attributes:
        group: Value heads per key head.
        channels: The power of two that holds `key_dim`.
        columns: How many of the state's a program has. It takes `blocks` programs to cover a head.
        chunk: Tokens per chunk, which is `2 ** levels`.
        slab: How many channels are taken at once where they need not all be.
        band: How many of them a sweep takes at once.
        whole_keys: Keys and queries are one piece each, so a sweep reads them where they are.
        keeps_keys: A sweep loads each key once, for both of its products.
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
    band: int = 0
    whole_keys: bool = False
    keeps_keys: bool = False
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

    The backward pass also gets M and P transposed. Keys and queries that are not whole are there in pieces: as
    k D, q D and k E if the decay is per channel, and else as they came.
    """

    solved: View
    reads: View
    factors: View
    decays: View
    solved_back: View | None = None
    reads_back: View | None = None
    recallers: View | None = None
    readers: View | None = None
    writers: View | None = None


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


def declines(call: Call, args: Delta) -> str | None:
    key_dim = args.k.shape[3]
    return f"takes keys of up to {_STEP_TILE} channels, not {key_dim}" if key_dim > _STEP_TILE else None


def gated_delta(call: Call, args: Delta) -> tuple[Array, Array]:
    tokens, state = args.tokens, args.state
    if not (tokens.time and tokens.sequences):
        return zeros(call, args.v.shape, call.dtype), unchanged(call, state, args.donate, _states(args), "float32")
    plan = _for_sweeps(_chunk_plan(call, args)) if _goes_in_chunks(args) else _step_plan(args)
    if args.donate and (final := reclaimed(call, state, *args[:5])) is not None:
        state, plan = final, plan._replace(in_place=True)
    else:
        final = empty(call, _states(args), "float32")
    inputs, out, grid = _inputs(call, args), empty(call, args.v.shape, call.dtype), _sweep_grid(tokens, plan)
    if plan.chunk == 1:
        launch(call, "delta_steps.step", grid, inputs, state, out, final, tokens.batch, plan=plan)
    else:
        chunks = _prepared(call, inputs, tile_count(tokens, plan.chunk) * plan.heads, plan)
        spoiled = empty(call, grid, "int32")
        _launch(call, plan, "delta_sweeps.forward", grid, inputs, chunks, state, out, final, spoiled)
        _launch(call, plan, "delta_steps.finish", grid, inputs, state, out, final, spoiled, tokens.batch)
    return out, final


def backward(call: Call, args: Delta, cotangents: tuple[Array | None, ...], wanted: frozenset[str]) -> dict[str, Array]:
    (d_out, d_final), tokens = cotangents, args.tokens
    if 0 in (*args.v.shape, tokens.sequences) or args.k.shape[3] > _MOST_CHANNELS:
        return {}
    d_out = zeros(call, args.v.shape, call.dtype) if d_out is None else d_out
    plan, inputs, found = _chunk_plan(call, args), _inputs(call, args), _blank_gradients(call, args, wanted)
    slots, slabs = tile_count(tokens, plan.chunk) * plan.heads, plan.channels // plan.slab
    scratch, sweep = partial(_scratch, call, slots), _for_sweeps(plan)
    grid = _sweep_grid(tokens, sweep)
    states, lines = (plan.channels, plan.blocks * plan.columns), (plan.chunk, plan.blocks * plan.columns)
    trail = Trail(scratch(*states), scratch(*states), scratch(*lines), scratch(*lines))
    of_decays = scratch(slabs + 1, plan.chunk) if "gate" in wanted and not plan.per_channel else None
    shares = Shares(scratch(plan.chunk, plan.channels), scratch(plan.chunk, plan.channels), of_decays)
    chunks, d_gate = _prepared(call, inputs, slots, plan, both_ways=True), found.get("gate")
    _launch(call, sweep, "delta_sweeps.retrace", grid, inputs, chunks, args.state, trail)
    results = found["v"], found.get("state")
    _launch(call, sweep, "delta_sweeps.backward", grid, inputs, chunks, d_out, d_final, trail, *results, tokens.batch)
    _launch(call, plan, "delta_gradients.of_pairs", (slots,), inputs, chunks, trail, d_out, found["beta"])
    if args.gate is not None and not plan.per_channel:
        _launch(call, plan, "delta_gradients.of_pair_decays", (slots,), inputs, chunks, shares.decays)
    arguments = inputs, chunks, trail, d_out, shares, d_gate
    launch(call, "delta_gradients.of_keys", (slots * slabs,), *arguments, plan=plan, num_warps=4)  # 2 would spill
    grid = slots // plan.group, plan.chunk // 16
    _launch(call, plan, "delta_gradients.add_shares", grid, inputs, shares, found["q"], found["k"], d_gate)
    return found


def _launch(call: Call, plan: Plan, kernel: str, grid: tuple[int, ...], *arguments: object) -> None:
    """A warp's share of a product is 16 of a chunk's tokens. More warps repeat some work, but bring registers."""
    holds_pieces = kernel.endswith(("prepare", "of_pair_decays")) and plan.keeps_keys and not plan.whole_keys
    holds_channels = kernel.startswith("delta_sweeps") and plan.per_channel and plan.channels > 128
    warps = plan.chunk // (8 if holds_pieces or holds_channels else 16)
    most_registers = 255  # left to itself, ptxas may spill to fit more programs
    launch(call, kernel, grid, *arguments, plan=plan, num_warps=warps, maxnreg=most_registers)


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
    q, k, v, beta, gate = views_of(call, *args[:5])
    return Inputs(q, k, v, beta, gate, args.scale, token_view(call, args.tokens))


def _sweep_grid(tokens: Tokens, plan: Plan) -> tuple[int, ...]:
    return (tokens.sequences * plan.heads * plan.blocks,)


def _scratch(call: Call, slots: int, *shape: int, dtype: str = "float32") -> View:
    return view_of(call, empty(call, (slots, *shape), dtype))


def _prepared(call: Call, inputs: Inputs, slots: int, plan: Plan, *, both_ways: bool = False) -> Chunks:
    scratch = partial(_scratch, call, slots)
    square = partial(scratch, plan.chunk, plan.chunk)

    def keys(count: int) -> View:
        return scratch(count, plan.chunk, plan.channels, dtype="bfloat16")

    decays = scratch(plan.channels if plan.per_channel else 1)
    chunks = Chunks(square(), square(), scratch(_FACTORS, plan.chunk), decays)
    if both_ways:
        chunks = chunks._replace(solved_back=square(), reads_back=square())
    if not plan.whole_keys:
        recallers = keys(plan.pieces)
        writers = keys(_ALL_PIECES) if plan.per_channel else recallers
        chunks = chunks._replace(recallers=recallers, readers=keys(plan.pieces), writers=writers)
    _launch(call, plan, "delta_chunks.prepare", (slots,), inputs, chunks)
    return chunks


def _goes_in_chunks(args: Delta) -> bool:
    tokens = args.tokens
    brief = tokens.time <= _MOST_STEPS or (tokens.packed and typical_time(tokens) <= _MOST_PACKED_STEPS)
    return not brief and args.k.shape[3] <= _MOST_CHANNELS


def _per_channel(args: Delta) -> bool:
    return args.gate is not None and args.gate.ndim == 4


def _plan(args: Delta, channels: int, columns: int) -> Plan:
    (_, _, key_heads, key_dim), (_, _, heads, value_dim) = args.k.shape, args.v.shape
    return Plan(
        heads, heads // max(key_heads, 1), key_dim, value_dim, args.gate_is_log, _per_channel(args), args.qk_l2norm,
        channels, columns, tiles(value_dim, columns),
    )  # fmt: skip


def _step_plan(args: Delta) -> Plan:
    channels = power_of_two(args.k.shape[3])
    return _plan(args, channels, min(power_of_two(args.v.shape[3]), max(_STEP_TILE // channels, 1)))


def _chunk_plan(call: Call, args: Delta) -> Plan:
    """The largest tiles that do not spill. Either size gives 32 heads of 128 about 4 warps per multiprocessor."""
    channels, target = power_of_two(args.k.shape[3], 16), gpu(call)
    whole_keys = call.dtype == "bfloat16" and not _per_channel(args)
    keeps_keys = target.capability == 90 and not _per_channel(args)  # only Hopper multiplies from shared memory
    chunk = 64 if keeps_keys else 32
    columns = min(power_of_two(args.v.shape[3], 16), 32 if channels <= (128 if keeps_keys else 32) else 16)
    plan = _plan(args, channels, columns)._replace(
        chunk=chunk,
        levels=chunk.bit_length() - 1,
        slab=min(channels, 32 if whole_keys else 16),
        band=min(channels, chunk),
        whole_keys=whole_keys,
        keeps_keys=keeps_keys,
        pieces=_ALL_PIECES if call.dtype == "float32" else 2,
    )
    # Under a mask it takes two stages to get a chunk ahead: its positions come first.
    return plan._replace(stages=1 + _chunks_ahead(plan, target) * (1 if args.tokens.trailing else 2))


def _for_sweeps(plan: Plan) -> Plan:
    """A thread has room for 32 numbers of the state. Only a sweep can take 8 columns: it never sums over them."""
    crowded = plan.channels * plan.columns > 32 * 2 * plan.chunk
    return plan._replace(columns=plan.columns // 2, blocks=2 * plan.blocks) if crowded else plan


def _chunks_ahead(plan: Plan, target: GPU) -> int:
    """How many a sweep has shared memory to fetch early. Small chunks leave half of it for a second program."""
    pieces = 1 if plan.whole_keys else plan.pieces
    if plan.keeps_keys:
        return (256 if plan.whole_keys else 192) // max(pieces * plan.channels, 128)
    key_bytes = 2 * (2 * pieces + (_ALL_PIECES if plan.per_channel else pieces)) * plan.channels
    return min(target.shared_memory // 2 // (plan.chunk * (key_bytes + 4 * (2 * plan.chunk + plan.columns))), 2)
