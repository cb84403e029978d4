"""ONNX's own node test cases, put to the public ops. The inputs, expected outputs and tolerances are all ONNX's."""

import importlib
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases
from onnx.backend.test.runner import Runner

import unifops

# Each translation takes a node's inputs in order and its attributes by name, so one that it does not know is an error.


def causal_conv(x, weight, bias=None, past=None, *, activation=b"none", dilation=1):
    activation = {b"none": None, b"silu": "silu", b"swish": "silu"}[activation]
    state = None if past is None else past.mT
    out, state = unifops.causal_conv1d(x.mT, weight[:, 0], bias, state=state, activation=activation, dilation=dilation)
    return {"output": out.mT, "present_state": state.mT}


def linear_attention(
    q, k, v, past=None, decay=None, beta=None, *, q_num_heads, kv_num_heads, v_num_heads=0, scale=0, update_rule=None
):
    dtype, heads = q.dtype, v_num_heads or kv_num_heads
    q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, heads)
    if decay is not None and decay.shape[-1] != heads:
        decay = split_heads(decay, heads)
    if update_rule in (b"linear", b"gated"):
        # These only add v. So does writing v / beta with a tiny beta: the correction is far below float32's rounding.
        beta = np.float32(2**-40)
        q, k, v = q.astype(np.float32), k.astype(np.float32), v / beta
    beta, group = np.broadcast_to(beta, v.shape[:3]), q_num_heads // kv_num_heads

    def run(reader=0, **padding):
        options = {"beta": beta, "log_decay": decay, "state": past, "scale": scale or None}
        return unifops.gated_delta(q[:, :, reader::group], k, v, **options, **padding)

    # ONNX lets a group of query heads read one state, which here is a call for each.
    out = np.stack([run(reader)[0] for reader in range(group)], axis=3)
    # The state after each token is what a rollback to it gives.
    states = np.stack([run(lengths=[time] * len(q))[1] for time in range(q.shape[1] + 1)], axis=1)
    states = states.astype(dtype if past is None else past.dtype)
    return {"output": join_heads(out).astype(dtype), "present_state": states[:, -1], "states": states[:, 1:]}


def attention(
    q, k, v, bias=None, past_keys=None, past_values=None, key_lengths=None, *, q_num_heads=0, kv_num_heads=0, **options
):
    flat, outputs, start = q.ndim == 3, {}, 0
    q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if past_keys is not None:
        start = past_keys.shape[2]
        cache = unifops.KVCache(past_keys, past_values, np.full(len(q), start))
        _, cache = unifops.rope_attention(k, k, v, None, cache=cache)  # only to append: q may be of another length
        keys, values = (x[:, :, : cache.lengths[0]] for x in cache[:2])
        outputs |= {"present_key": keys, "present_value": values}
        k, v = keys.swapaxes(1, 2), values.swapaxes(1, 2)
    if key_lengths is None:
        key_lengths, starts = np.full(len(q), k.shape[1]), np.full(len(q), start)
    else:
        starts = key_lengths - q.shape[1]
    options.pop("softmax_precision", None)  # ours is always float32
    if options.pop("qk_matmul_output_mode", 0) == 3:  # with one-hot values, the output is the softmax itself
        one_hot = np.broadcast_to(np.eye(k.shape[1], dtype=k.dtype)[:, None], (*k.shape[:3], k.shape[1]))
        outputs["qk_matmul_output"] = attend(q, k, one_hot, bias, starts, key_lengths, **options).swapaxes(1, 2)
    out = attend(q, k, v, bias, starts, key_lengths, **options)
    return outputs | {"Y": join_heads(out) if flat else out.swapaxes(1, 2)}


def attend(q, k, v, bias, starts, key_lengths, *, is_causal=0, left_window_size=-1, right_window_size=-1, **scoring):
    """Row b's first query sits at key ``starts[b]``."""
    (batch, time, heads, _), slots = q.shape, np.arange(k.shape[1])
    if bias is not None:  # ONNX hides the keys that a short mask does not reach
        missing = [(0, 0)] * (bias.ndim - 1) + [(0, len(slots) - bias.shape[-1])]
        bias = np.pad(bias, missing, constant_values=False if bias.dtype == bool else -np.inf)
    if is_causal and (starts + time <= key_lengths).all():
        # Our queries are the last real keys, so hiding the keys after them gives ONNX's alignment, top-left included.
        key_lengths = starts + time
        scoring |= {"causal": True, "window": left_window_size + 1 or None}
    else:  # a window that looks ahead, or queries past the last key, take an explicit mask
        ahead = slots - (starts[:, None, None, None] + np.arange(time)[:, None])
        left, right = (np.inf if size < 0 else size for size in (left_window_size, right_window_size))
        band = (-left <= ahead) & (ahead <= (0 if is_causal else right))
        if not band.all():
            assert bias is None
            bias = band
        scoring |= {"causal": False}
    key_mask = slots < key_lengths[:, None]
    if bias is None:
        return unifops.attention(q, k, v, key_mask=key_mask, **scoring)
    per_head = bias.ndim > 2 and bias.shape[-3] > 1
    bias = np.broadcast_to(bias, (batch, heads if per_head else 1, time, len(slots)))
    if not per_head:
        return unifops.attention(q, k, v, key_mask=key_mask, attn_mask=bias, **scoring)
    # Our heads share a mask, so each becomes a row of the batch.
    rows = (np.concatenate(x.repeat(heads // x.shape[2], axis=2).swapaxes(1, 2))[:, :, None] for x in (q, k, v))
    masks = {"key_mask": key_mask.repeat(heads, axis=0), "attn_mask": np.concatenate(bias)[:, None]}
    return unifops.attention(*rows, **masks, **scoring).reshape(batch, heads, time, -1).swapaxes(1, 2)


def rotary_embedding(x, cos, sin, positions=None, *, interleaved=0, num_heads=0, rotary_embedding_dim=0):
    assert rotary_embedding_dim in (0, 2 * cos.shape[-1])  # a table's width says how much rotates
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    out = unifops.apply_rope(split_heads(x, num_heads), unifops.RopeTable(cos, sin, bool(interleaved)))
    return {"output": join_heads(out) if x.ndim == 3 else out.swapaxes(1, 2)}


def split_heads(x, heads):
    """To (batch, time, heads, dim), from either of ONNX's layouts."""
    return x.swapaxes(1, 2) if x.ndim == 4 else x.reshape(*x.shape[:2], heads, x.shape[2] // heads)


def join_heads(x):
    return x.reshape(*x.shape[:2], np.prod(x.shape[2:]))


TRANSLATIONS = {
    "CausalConvWithState": causal_conv,
    "LinearAttention": linear_attention,
    "Attention": attention,
    "RotaryEmbedding": rotary_embedding,
}

# Importing a module registers its cases. collect_testcases would build those of every other op as well.
for module in ("causal_conv_with_state", "linear_attention", "attention", "rotaryembedding"):
    importlib.import_module(f"{node_cases.__name__}.{module}")
CASES = {
    case.name.removeprefix("test_"): case
    for case in node_cases._NodeTestCases
    if "_expanded" not in case.name and case.model.graph.node[0].op_type in TRANSLATIONS
}

# No case is left out, but these ask for one output that no op has. The rest of their outputs are compared.
SCORES = {"qk_matmul_output": "attention never holds its scores, and their softmax does not determine them"}
UNAVAILABLE = {
    "attention_3d_with_past_and_present_qk_matmul": SCORES,
    "attention_3d_with_past_and_present_qk_matmul_bias": SCORES,
    "attention_3d_with_past_and_present_qk_matmul_softcap": SCORES,
    "attention_4d_with_past_and_present_qk_matmul": SCORES,
    "attention_4d_with_past_and_present_qk_matmul_bias": SCORES,
    "attention_4d_with_past_and_present_qk_matmul_bias_3d_mask": SCORES,
    "attention_4d_with_past_and_present_qk_matmul_bias_3d_mask_causal": SCORES,
    "attention_4d_with_past_and_present_qk_matmul_bias_4d_mask": SCORES,
    "attention_4d_with_past_and_present_qk_matmul_bias_4d_mask_causal": SCORES,
    "attention_4d_with_qk_matmul": SCORES,
    "attention_4d_with_qk_matmul_bias": SCORES,
    "attention_4d_with_qk_matmul_softcap": SCORES,
}


def test_no_case_has_gone_missing():
    assert UNAVAILABLE.keys() <= CASES.keys()
    whole = Counter(case.model.graph.node[0].op_type for name, case in CASES.items() if name not in UNAVAILABLE)
    assert whole >= Counter(CausalConvWithState=17, LinearAttention=25, Attention=81, RotaryEmbedding=8)


@pytest.mark.parametrize("implementation", ["cpu", "reference"])
@pytest.mark.parametrize("name", CASES)
def test_gives_what_onnx_expects(name, implementation):
    case = CASES[name]
    [node], [(inputs, outputs)] = case.model.graph.node, case.data_sets
    given = dict(zip(filter(None, node.input), inputs, strict=True))
    expected = dict(zip(filter(None, node.output), outputs, strict=True))
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    with unifops.use(implementation):
        actual = TRANSLATIONS[node.op_type](*map(given.get, node.input), **attributes)

    assert expected.keys() - actual.keys() == set(UNAVAILABLE.get(name, ()))
    for output in expected.keys() & actual.keys():
        # ONNX's own comparison: shape, dtype, and the case's tolerance, which it widens for bfloat16.
        Runner.assert_similar_outputs([expected[output]], [actual[output]], case.rtol, case.atol)
