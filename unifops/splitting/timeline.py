"""Conv and the delta rule on one piece of a sequence, while other processes work on the other pieces.

Each process sums up what its piece does to a state, all exchange those summaries, and each then knows the state at the
start of its piece and runs the op from there.

Every process takes the same steps, whatever its place and its padding. A backward pass then exchanges gradients at the
same points in all of them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import unifops
from unifops.checks import Checker, on_host
from unifops.kv_cache import beside
from unifops.padding import Tokens, read_padding
from unifops.plugin import Array

_PADDING = ("lengths", "mask", "cu_seqlens")


class Piece(NamedTuple):
    """One process's part of the time axis.

    Attributes:
        rank: How many pieces come before it.
        start: Its first position in the whole.
        total: The length of the whole.
        gather: Stacks every process's array, in order, along a new first axis. Gradients flow back through it.
    """

    rank: int
    start: int
    total: int
    gather: Callable[[Array], Array]


def causal_conv1d(piece: Piece, x: Array, weight: Array, bias: Array | None = None, **options: Any) -> Any:
    """The piece's output and the whole's state. `x` and `mask` are the piece's, and other arguments the whole's."""
    check = Checker("causal_conv1d")
    check.array("x", x, ("batch", "time", "channels"))
    tokens, padding = _own_padding(check, piece, options)
    xp, state = check.framework.xp, options.pop("state", None)
    options["donate"] = False

    def convolve(inputs: Array, **more: Any) -> tuple[Array, Array]:
        return unifops.causal_conv1d(inputs, weight, bias, **options, **more)

    _, blank = convolve(x[:, :0])  # the op checks the other arguments, and says how long the history is
    if not (history := blank.shape[1]):
        return convolve(x, state=state, **padding)

    # The summary is each sequence's last real inputs, with one more channel that marks the slots that are filled.
    counts = beside(check, x, tokens.counts())
    back = xp.arange(-history, 0, device=check.framework.device(x))
    filled = counts[:, None] + back >= 0
    if tokens.batch and tokens.time:
        places = xp.clip(xp.cumulative_sum(counts)[:, None] + back, 0, None)
        places = places if tokens.order is None else beside(check, x, tokens.order)[places]
        tail = x[places // tokens.time, places % tokens.time]
    else:
        _, tail = convolve(x, **padding)
    tails = piece.gather(xp.concat((tail, xp.astype(filled, x.dtype)[..., None]), axis=-1))

    # The tails, end to end, are a padded sequence that leaves the same states as the pieces do.
    tails = xp.concat(xp.unstack(tails), axis=1)
    inputs, real = tails[..., :-1], tails[..., -1] != 0
    earlier = xp.arange(tails.shape[1], device=check.framework.device(x)) < piece.rank * history
    _, before = convolve(inputs, state=state, mask=real & earlier)
    _, final = convolve(inputs, state=state, mask=real)
    return convolve(x, state=before, **padding)[0], final


def gated_delta(piece: Piece, q: Array, k: Array, v: Array, **options: Any) -> Any:
    """The piece's output and the whole's state. `lengths`, `cu_seqlens` and `state` are the whole's."""
    check = Checker("gated_delta")
    check.array("q", q, ("batch", "time", "key_heads", "key_dim"))
    check.array("v", v, ("batch", "time", "value_heads", "value_dim"), (check.dtype,))
    tokens, padding = _own_padding(check, piece, options)
    xp, device, given = check.framework.xp, check.framework.device(q), options.pop("state", None)
    options |= padding | {"donate": False}
    key_dim, (*_, heads, value_dim) = q.shape[3], v.shape
    wide, rows = "float64" if check.dtype == "float64" else "float32", (tokens.sequences, heads, key_dim)
    if given is not None:
        check.array("state", given, ("sequences", "value_heads", "key_dim", "value_dim"))

    # A piece takes a state S to `transition @ S + written`. So `written` is what it makes of a state of zeros, and
    # `transition` what it makes of the identity when every value is zero.
    _, written = unifops.gated_delta(q, k, v, **options)
    identity = xp.broadcast_to(xp.eye(key_dim, dtype=written.dtype, device=device), (*rows, key_dim))
    nothing = xp.broadcast_to(xp.zeros(key_dim, dtype=v.dtype, device=device), (*v.shape[:3], key_dim))
    _, transition = unifops.gated_delta(q, k, nothing, state=identity, **options)
    active = check.cast(beside(check, q, tokens.counts()) > 0, wide)[:, None, None, None]
    summaries = piece.gather(xp.concat((written, transition, xp.broadcast_to(active, (*rows, 1))), axis=-1))
    start = xp.zeros_like(written) if given is None else check.cast(given, wide)

    def chain(_: object, summaries: Array) -> tuple[Array, Array]:
        states = [start]
        for summary in xp.unstack(summaries):
            written, transition, active = summary[..., :value_dim], summary[..., value_dim:-1], summary[..., -1:] != 0
            states.append(xp.where(active, transition @ states[-1] + written, states[-1]))
        return xp.stack(states)[piece.rank, ...], states[-1]  # stacked, so that even the first depends on the exchange

    before, final = check.framework.evaluate(chain, check.call(), summaries)
    return unifops.gated_delta(q, k, v, state=before, **options)[0], final


ALONG_TIME: dict[str, Any] = {"causal_conv1d": causal_conv1d, "gated_delta": gated_delta}


def _own_padding(check: Checker, piece: Piece, options: dict[str, Any]) -> tuple[Tokens, dict[str, Any]]:
    """Take the padding out of `options`, and give the piece's: as tokens, and as keywords for an op."""
    padding, time = {name: options.pop(name, None) for name in _PADDING}, check.sizes["time"]
    if padding["mask"] is None:
        check.sizes["time"] = piece.total
        whole = read_padding(check, **padding)
        check.sizes["time"] = time
        if whole.starts is not None:
            name, ends = ("cu_seqlens", whole.starts) if whole.packed else ("lengths", whole.counts())
            padding[name] = (np if on_host(ends) else check.framework.xp).clip(ends - piece.start, 0, time)
        else:
            padding["lengths"] = None
    return read_padding(check, **padding), padding
