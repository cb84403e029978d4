"""The usual mix-ups. One fits if a port's outputs pass the judge once the call is mixed up in the same way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..comparisons import MismatchError
from ..oracle import Array, Padding
from .answers import answer, rounded
from .calls import Call
from .files import Tensors

# Gives the call that the port really answered and its outputs in our layout, or None if it does not apply.
Rewrite = Callable[[Call, Tensors], tuple[Call, Tensors] | None]


class MixUp(NamedTuple):
    name: str
    advice: str
    rewrite: Rewrite


def _transposed(state: Array, shape: tuple[int, ...]) -> Array:
    """What memory holds if it is read with the last two axes of ``shape`` swapped."""
    return state.reshape(*shape[:-2], shape[-1], shape[-2]).mT


def _state_read_transposed(call: Call, outputs: Tensors) -> tuple[Call, Tensors] | None:
    if (state := call.inputs.get("state")) is None:
        return None
    return call.with_inputs(state=_transposed(state, state.shape)), outputs


def _state_written_transposed(call: Call, outputs: Tensors) -> tuple[Call, Tensors] | None:
    if (state := outputs.get("state")) is None:
        return None
    rows, columns = (
        (call.inputs["k"].shape[3], call.inputs["v"].shape[3])
        if call.op == "gated_delta"
        else ((call.inputs["weight"].shape[1] - 1) * call.options["dilation"], call.first.shape[2])
    )
    if state.shape[-2:] not in ((rows, columns), (columns, rows)):  # the header may or may not give it away
        return None
    return call, outputs | {"state": _transposed(state, (*state.shape[:-2], rows, columns))}


def _heads_tiled(call: Call, outputs: Tensors) -> tuple[Call, Tensors] | None:
    if "q" not in call.inputs:
        return None
    q, k, v = (call.inputs[name] for name in "qkv")
    heads, key_heads = max(q.shape[2], v.shape[2]), k.shape[2]
    if key_heads in (1, heads) or outputs["out"].shape[2:3] != (heads,):
        return None
    key_head = np.arange(heads) % key_heads
    if call.op == "gated_delta":
        return call.with_inputs(q=q[:, :, key_head], k=k[:, :, key_head]), outputs
    # The cache must keep its heads, so the queries move to the key heads that they used.
    order, sinks = np.argsort(key_head), call.inputs.get("sinks")
    moved = call.with_inputs(q=q[:, :, order], sinks=None if sinks is None else sinks[order])
    return moved, outputs | {"out": outputs["out"][:, :, order]}


def _gate_misread(given: str, read_as: str) -> Rewrite:
    def rewrite(call: Call, outputs: Tensors) -> tuple[Call, Tensors] | None:
        if given not in call.inputs:
            return None
        return call.with_inputs(**{given: None, read_as: call.inputs[given]}), outputs

    return rewrite


def _q_not_scaled(call: Call, outputs: Tensors) -> tuple[Call, Tensors] | None:
    return None if call.options.get("scale", 1) == 1 else (call.with_options(scale=1.0), outputs)


def _other_pairing(call: Call, outputs: Tensors) -> tuple[Call, Tensors] | None:
    return (call.with_options(interleaved=not call.options["interleaved"]), outputs) if "cos" in call.inputs else None


def _padding_as_tokens(*zeroed: str, ready_angles: bool = False) -> Rewrite:
    """Padding is run like real tokens, after the named inputs are zeroed there.

    It then shifts the positions of later tokens, unless the port takes the ready angles.
    """

    def rewrite(call: Call, outputs: Tensors) -> tuple[Call, Tensors] | None:
        if call.op == "attention" or not call.padding.keys() & {"lengths", "mask"}:
            return None
        if ready_angles:
            if not call.options.get("rope"):
                return None
            call = call.with_options(rope=None).with_inputs(positions=None)
        padded = Padding(call.first.shape, **call.padding).padded
        cleared = {name: call.inputs[name].copy() for name in zeroed if name in call.inputs}
        if not padded.any() or (zeroed and not cleared) or outputs["out"].shape[:2] != padded.shape:
            return None
        for x in cleared.values():
            x[padded] = 0
        unpadded = call.with_inputs(lengths=None, mask=None, **cleared)
        out, unmasked = outputs["out"].copy(), rounded(answer(unpadded))["out"]
        if out.shape == unmasked.shape and not out[padded].any():  # the port masked its output afterwards
            out[padded] = unmasked[padded]
        return unpadded, outputs | {"out": out}

    return rewrite


_PADDING = "padding in state", "skip padded positions: zeroing their inputs or outputs is not enough"
_LAYOUT = "it is (key_dim, value_dim) for the delta rule and (history, channels) for the conv"

# In the order in which they are applied. Padding is last because it runs the call as the others have left it.
MIXUPS = (
    MixUp("state transposed on the way in", _LAYOUT, _state_read_transposed),
    MixUp("state transposed on the way out", _LAYOUT, _state_written_transposed),
    MixUp("heads tiled", "head h uses key head h / (heads / key_heads), not h % key_heads", _heads_tiled),
    MixUp("log gate read as linear", "the state decays by exp(log_decay)", _gate_misread("log_decay", "decay")),
    MixUp("linear gate read as log", "the state decays by decay itself", _gate_misread("decay", "log_decay")),
    MixUp("q not scaled", "multiply q by the option scale", _q_not_scaled),
    MixUp("RoPE pairing", "channel i pairs with i + dim / 2, or with its neighbour if interleaved", _other_pairing),
    MixUp(*_PADDING, _padding_as_tokens()),
    MixUp(*_PADDING, _padding_as_tokens(ready_angles=True)),
    MixUp(*_PADDING, _padding_as_tokens("q", "k", "v", ready_angles=True)),
    MixUp(*_PADDING, _padding_as_tokens("x", "q", "k", "v", "beta")),
    MixUp(*_PADDING, _padding_as_tokens("q", "k", "v", "beta", "log_decay", "decay")),
)

_PATIENCE = 12  # vectors of an op that no combination explains, after which new mix-ups are tried one at a time


@dataclass
class Detective:
    """Explains one op's failures. A port makes the same mistakes throughout, so what has fitted is tried first."""

    fitted: set[MixUp] = field(default_factory=set)
    unexplained: int = 0

    @np.errstate(all="ignore")
    def explain(self, call: Call, outputs: Tensors) -> Sequence[MixUp]:
        """Mix-ups that together give these outputs, none of which can be spared; or nothing."""

        def novelty(suspects: Sequence[MixUp]) -> int:
            return len(set(suspects) - self.fitted)

        possible = [mixup for mixup in MIXUPS if mixup.rewrite(call, outputs)]
        groups = (group for size in range(len(possible)) for group in combinations(possible, size + 1))
        for suspects in sorted(groups, key=novelty):  # stable, so a group comes after its parts
            if self.unexplained >= _PATIENCE and novelty(suspects) > 1:
                break
            if len({mixup.name for mixup in suspects}) == len(suspects) and _fit(suspects, call, outputs):
                self.fitted.update(suspects)
                return suspects
        self.unexplained += 1
        return ()


def _fit(suspects: Sequence[MixUp], call: Call, outputs: Tensors) -> bool:
    for mixup in suspects:
        if not (rewritten := mixup.rewrite(call, outputs)):
            return False
        call, outputs = rewritten
    try:
        call.judge(outputs)
    except MismatchError:
        return False
    return True
