"""One call to any of flash-linear-attention's delta rules, whose functions differ mostly in their signatures."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import unifops
from unifops.checks import Checker
from unifops.compat import gates
from unifops.compat.fla_options import read_offsets, refuse_unknown, require_unset
from unifops.padding import read_padding
from unifops.plugin import INTEGERS, Array

_KEYS = "batch", "time", "key_heads", "key_dim"
_PER_HEAD = "batch", "time", "value_heads"


def activated_gate(
    check: Checker, g: Array, log_rate: Array | None, bias: Array | None, lower_bound: float | None, per_key: bool
) -> Array:
    """The log decay from a raw `g`, which ends in heads or, if `per_key`, in heads and key channels."""
    if g.ndim <= per_key:
        raise check.wrong_value("g", "(..., heads, key_dim)" if per_key else "(..., heads)", tuple(g.shape))
    shape = g.shape[-2:] if per_key else g.shape[-1:]

    def shaped(name: str, array: Array | None, shape: Any) -> Array | None:
        if array is None:
            return None
        check.array(name, array, None)
        if array.numel() != shape.numel():
            raise check.wrong_value(name, f"{shape.numel()} numbers", array.numel())
        return array.reshape(shape)

    log_rate, bias = shaped("A_log", log_rate, shape[:1] + (1,) * per_key), shaped("dt_bias", bias, shape)
    return gates.log_decay(check.framework.xp, g, log_rate, bias, lower_bound)


class DeltaCall:
    """Takes a function's arguments by name, and the names that its `**kwargs` may hold."""

    def __init__(self, op: str, arguments: Mapping[str, Any], *keywords: str, per_key: bool = False) -> None:
        self._check = check = Checker(op)
        refuse_unknown(check, arguments, keywords)
        given = {**arguments, **arguments.get("kwargs", {})}
        self._get: Callable[..., Any] = given.get
        get = self._get
        if "transpose_state_layout" in given and get("state_v_first"):
            raise check.wrong_value("the layout", "at most one of state_v_first and transpose_state_layout", "both")
        self._v_first = get("state_v_first") or get("transpose_state_layout")
        self._chunk_size = get("chunk_size", 64)
        if self._chunk_size not in (sizes := (32, 64) if per_key else (16, 32, 64)):
            raise check.wrong_value("chunk_size", f"one of {sizes}", self._chunk_size)

        q, k, v = given["q"], given["k"], given["v"]
        dtypes = {
            check.array("q", q, _KEYS),
            check.array("k", k, _KEYS),
            check.array("v", v, (*_PER_HEAD, "value_dim")),
        }
        self._v, self._qkv = v, (q, k, v) if len(dtypes) == 1 else (q.float(), k.float(), v.float())
        self._beta, self._gate, self._offsets = self._read_beta(), self._read_gate(per_key), read_offsets(check, given)
        self._initial: Any = get("initial_state")
        if self._initial is not None:
            sides = ("value_dim", "key_dim") if self._v_first else ("key_dim", "value_dim")
            check.array("initial_state", self._initial, ("states", "value_heads", *sides))
        elif get("inplace_final_state") or get("ssm_state_indices") is not None:
            raise check.wrong_value("initial_state", "given beside inplace_final_state or ssm_state_indices", None)
        if get("out") is not None:
            check.array("out", given["out"], (*_PER_HEAD, "value_dim"))

    def _read_beta(self) -> Array:
        check, get, beta = self._check, self._get, self._get("beta")
        if beta is None:
            beta = self._v.new_ones(self._v.shape[:3])
        check.array("beta", beta, _PER_HEAD)
        if get("use_beta_sigmoid_in_kernel"):
            return gates.write_strength(check.framework.xp, beta, get("allow_neg_eigval", False))
        require_unset(check, get, "without use_beta_sigmoid_in_kernel", "allow_neg_eigval")
        return beta

    def _read_gate(self, per_key: bool) -> Array | None:
        check, get = self._check, self._get
        g, gk, log_rate, bound = get("g"), get("gk"), get("A_log"), get("lower_bound")
        raw = get("use_gate_in_kernel")
        if g is not None or raw:
            check.array("g", g, (*_PER_HEAD, "key_dim") if per_key else _PER_HEAD)
        if not raw:  # under `safe_gate`, a bound is the caller's promise about the gate
            unused = ("A_log", "dt_bias") if get("safe_gate") else ("A_log", "dt_bias", "lower_bound")
            require_unset(check, get, "without use_gate_in_kernel", *unused)
        elif log_rate is None and not per_key:
            raise check.wrong_value("A_log", "given beside use_gate_in_kernel", None)
        elif get("safe_gate") and (bound is None or not -5 <= bound < 0):
            raise check.wrong_value("lower_bound", "at least -5 and below 0 under safe_gate", bound)
        else:
            g = activated_gate(check, g, log_rate, get("dt_bias"), bound, per_key)
        if gk is None:
            return g
        check.array("gk", gk, (*_PER_HEAD, "key_dim"))
        return gk if g is None else gk.float() + g[..., None]

    def result(self) -> tuple[Array, ...]:
        get = self._get
        if get("ssm_state_indices") is None:
            require_unset(self._check, get, "without ssm_state_indices", "num_accepted_tokens")
            out, final = self._whole()
        else:
            out, final = self._through_pool()
        out = out.to(self._v.dtype) if (target := get("out")) is None else target.copy_(out)
        return (out, final, self._chunk_states()) if get("return_intermediate_states") else (out, final)

    def _turned(self, state: Array) -> Array:
        """A view of their layout in ours, or the reverse."""
        return state.mT if self._v_first and state is not None else state

    def _run(self, state: Array | None, span: tuple[slice, slice] | None = None, donate: bool = False) -> Any:
        """Every token, or some of one sequence's."""
        arrays = *self._qkv, self._beta, self._gate
        q, k, v, beta, gate = arrays if span is None else (None if x is None else x[span] for x in arrays)
        options: dict[str, Any] = {"scale": self._get("scale"), "qk_l2norm": self._get("use_qk_l2norm_in_kernel")}
        options |= {"cu_seqlens": None if span else self._offsets, "donate": donate}
        return unifops.gated_delta(q, k, v, beta=beta, log_decay=gate, state=state, **options)

    def _whole(self) -> tuple[Array, Array]:
        state = self._turned(self._initial)
        if self._get("inplace_final_state"):
            out, new = self._run(state, donate=True)
            if new is not state:
                state.detach().copy_(new.detach())
            return out, self._initial
        # Given a copy to update, the kernel leaves the state in their layout, far faster than torch would transpose it.
        donate = bool(self._v_first) and state is not None
        out, new = self._run(state.clone() if donate else state, donate=donate)
        return out.contiguous(), self._turned(new).contiguous() if self._get("output_final_state") else None

    def _sequences(self) -> list[tuple[int, range]]:
        """The row and the times of each."""
        batch, time = self._v.shape[:2]
        if self._offsets is None:
            return [(row, range(time)) for row in range(batch)]
        starts: Any = read_padding(self._check, None, None, self._offsets).starts
        return [(0, range(*ends)) for ends in itertools.pairwise(starts.tolist())]

    def _chunk_states(self) -> Array:
        """The state before each chunk, `(batch, chunks, heads, ...)`."""
        size, sizes, sequences = self._chunk_size, self._check.sizes, self._sequences()
        count = sum(len(times[::size]) for _, times in sequences)
        states = self._qkv[1].new_zeros(count, sizes["value_heads"], sizes["key_dim"], sizes["value_dim"])
        places = itertools.count()
        for number, (row, times) in enumerate(sequences):
            state = None if self._initial is None else self._turned(self._initial[number : number + 1])
            for start in times[::size]:
                if start > times.start:
                    _, state = self._run(state, (slice(row, row + 1), slice(start - size, start)))
                states[next(places)] = 0 if state is None else state[0]
        return self._turned(states).contiguous().unflatten(0, (sizes["batch"], -1))

    def _through_pool(self) -> tuple[Array, Array]:
        """Resume from a slot of the pool, and keep the state after every token: in its slot, or else in its own row."""
        pool, sequences, in_place = self._initial.detach(), self._sequences(), self._get("inplace_final_state")
        slots, resumed = self._read_slots([len(times) for _, times in sequences])
        out, (batch, time, *_) = self._v.new_zeros(self._v.shape), self._v.shape
        kept = pool if in_place else pool.new_zeros(batch * time, *pool.shape[1:]).float()
        for (row, times), own, source in zip(sequences, slots, resumed, strict=True):
            state = self._turned(pool[source : source + 1])
            for step, at in enumerate(times):
                target, span = own[step] if in_place else row * time + at, (slice(row, row + 1), slice(at, at + 1))
                out[span], new = self._run(state, span, donate=bool(in_place) and step == 0 and target == source)
                if new is not state:
                    self._turned(kept)[target] = new[0].detach()
                state = new
        return out, self._initial if in_place else kept if self._get("output_final_state") else None

    def _read_slots(self, counts: list[int]) -> tuple[list[list[int]], list[int]]:
        """Each sequence's slots, and the one that it resumes from."""
        check, table, accepted = self._check, self._get("ssm_state_indices"), self._get("num_accepted_tokens")
        check.sizes["sequences"] = len(counts)
        axes = ("sequences",) if getattr(table, "ndim", 0) == 1 else ("sequences", "steps")
        check.array("ssm_state_indices", table, axes, INTEGERS)
        slots, columns = (table[:, None] if table.ndim == 1 else table).tolist(), [1] * len(counts)
        if accepted is not None:
            check.array("num_accepted_tokens", accepted, ("sequences",), INTEGERS)
            columns = accepted.tolist()
        resumed = []
        for own, count, column in zip(slots, counts, columns, strict=True):
            written = count if self._get("inplace_final_state") else 0
            if len(own) < written:
                raise check.wrong_value("ssm_state_indices", f"a slot for each of {count} tokens", len(own))
            if count and not 1 <= column <= len(own):
                raise check.wrong_value("num_accepted_tokens", f"from 1 to {len(own)}", column)
            for slot in [own[column - 1], *own[:written]] if count else []:
                if not 0 <= slot < len(self._initial):
                    raise check.wrong_value("ssm_state_indices", f"from 0 to {len(self._initial) - 1}", slot)
            resumed.append(own[column - 1] if count else 0)
        return slots, resumed
