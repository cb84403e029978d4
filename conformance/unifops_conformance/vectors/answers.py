"""The oracle's answer to a call, with each element's allowed error, so that a port can judge itself."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .. import oracle
from ..oracle import Array, KVCache, Padding
from ..oracle.padding import Sequence
from ..tolerances import TOLERANCES
from .calls import Call
from .files import Tensors


class Answer(NamedTuple):
    values: Array
    dtype: DTypeLike  # the output's
    allowed: Array | None = None  # None if the bits must match


def rounded(answers: dict[str, Answer]) -> Tensors:
    """The outputs of a flawless port."""
    return {name: answer.values.astype(answer.dtype) for name, answer in answers.items()}


def expected_tensors(answers: dict[str, Answer]) -> Tensors:
    tensors = {name: answer.values for name, answer in answers.items()}
    bounds = {name: answer.allowed for name, answer in answers.items() if answer.allowed is not None}
    return tensors | {f"{name}.allowed": allowed.astype(np.float32) for name, allowed in bounds.items()}


def answer(call: Call) -> dict[str, Answer]:
    if call.op == "rope_attention":
        return _rope_attention(call)
    result = getattr(oracle, call.op)(**call.arguments)
    match call.op:
        case "causal_conv1d":
            return {"out": _output(call, result[0]), "state": _exact(result[1].astype(call.first.dtype))}
        case "gated_delta":
            state_dtype = oracle.accumulator(call.first.dtype)
            allowed = TOLERANCES[call.op].bound(result[1], state_dtype)
            allowed[[s.number for s in Padding(call.first.shape, **call.padding).sequences if not s.tokens.size]] = 0
            return {"out": _output(call, result[0]), "state": Answer(result[1], state_dtype, allowed)}
        case "fp8_quantize":
            return {"codes": _exact(result[0].view(np.uint8)), "scales": _exact(result[1])}
    return {"out": _output(call, result) if call.op in TOLERANCES else _exact(result)}


def _exact(values: Array) -> Answer:
    return Answer(values, values.dtype)


def _output(call: Call, out: Array, extra: Array | float = 0.0) -> Answer:
    allowed = TOLERANCES[call.op].bound(out, call.first.dtype) + extra
    if call.padding:
        allowed[Padding(out.shape, **call.padding).padded] = 0
    return Answer(out, call.first.dtype, allowed)


def _rope_attention(call: Call) -> dict[str, Answer]:
    options = call.arguments
    q, k, v, rope, old = (options.pop(name, None) for name in ("q", "k", "v", "rope", "cache"))
    cache = oracle.append_to_cache(k, v, rope, cache=old, positions=options.get("positions"), **call.padding)
    keys, values = (x[:, :, : cache.lengths.max(initial=0)].copy() for x in (cache.keys, cache.values))
    allowed, leeway = np.zeros(keys.shape), np.zeros(keys.shape)
    for n, length in enumerate(cache.lengths):
        keys[n, :, length:] = values[n, :, length:] = 0
        new = np.s_[n, :, 0 if old is None else old.lengths[n] : length]
        allowed[new] = TOLERANCES["apply_rope"].bound(keys[new], k.dtype)
        unrounded = TOLERANCES["apply_rope"].bound(keys[new], oracle.accumulator(k.dtype))
        leeway[new] = (keys[new] + unrounded).astype(k.dtype) - (keys[new] - unrounded).astype(k.dtype)
    stored = KVCache(keys.astype(k.dtype), values, cache.lengths, cache.offsets)
    return {
        "out": _output(call, oracle.attend_to_cache(q, rope, stored, **options), _drift(call, leeway, values)),
        "cache.keys": Answer(keys, k.dtype, allowed),
        "cache.values": _exact(values.astype(v.dtype)),
        "cache.lengths": _exact(cache.lengths.astype(np.int32)),
    }


def _drift(call: Call, leeway: Array, values: Array) -> Array:
    """How far the output may move because a key near a tie rightly rounds the other way, by its ``leeway``.

    The judge attends to the port's own keys and needs no such term, but a file is written before they are known. Scores
    that move by at most d move a softmax's weights by at most d in all.
    """
    q = call.first
    if "cos" in call.inputs:
        table = oracle.RopeTable(call.inputs["cos"], call.inputs["sin"], call.options["interleaved"])
        with np.errstate(invalid="ignore"):  # padding holds infinities
            q = oracle.apply_rope(q, table)
    heads = q.shape[2]
    key_head = np.arange(heads) // (heads // leeway.shape[1])

    def solo(sequence: Sequence) -> Array:
        moves = np.einsum("thd,hsd->ths", np.abs(sequence.of(q)), leeway[sequence.number, key_head])
        largest = np.abs(np.nan_to_num(values[sequence.number])).max()
        return np.asarray(abs(call.options["scale"]) * moves.max(axis=2, keepdims=True) * largest)

    return Padding(q.shape, **call.padding).run(solo, (heads, 1))
