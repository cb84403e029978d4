"""The backward kernels, against the float64 reference, at sizes that cross their chunks, blocks and segments."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import unifops
from unifops.registry import load_framework
from unifops_conformance.tolerances import TOLERANCES

TORCH = load_framework("torch")
HOLES = np.random.default_rng(0).random((3, 1000)) < [[0.8], [0.0], [0.4]]


def normal(*shape):
    return torch.randn(shape)


def padded(form, time):
    """The batch size, the count of sequences and the keywords."""
    return {
        "whole": (2, 2, {}),
        "no rows": (0, 0, {}),
        "one row": (1, 1, {}),
        "lengths": (3, 3, {"lengths": [time, 0, min(time, 2)]}),
        "holes": (3, 3, {"mask": HOLES[:, :time]}),
        "packed": (1, 4, {"cu_seqlens": [0, time // 7, time // 7, time // 2, time * 9 // 10]}),
    }[form]


def conv(form, time=300, channels=70, width=4, dilation=1, activation="silu"):
    batch, rows, padding = padded(form, time)
    inputs = {"x": normal(batch, time, channels), "weight": normal(channels, width), "bias": normal(channels)}
    inputs["state"] = normal(rows, (width - 1) * dilation, channels)
    return partial(unifops.causal_conv1d, activation=activation, dilation=dilation, **padding), inputs


def delta(form, time=50, heads=(2, 4), dims=(22, 19), gate="log_decay", per_channel=False, qk_l2norm=True):
    (batch, rows, padding), key = padded(form, time), (time, heads[0], dims[0])
    inputs = {"q": normal(batch, *key), "k": normal(batch, *key) / dims[0] ** 0.5}
    inputs |= {"v": normal(batch, time, heads[1], dims[1]), "beta": torch.rand(batch, time, heads[1])}
    inputs["state"] = normal(rows, heads[1], *dims)
    decay = 1 - torch.rand(batch, time, heads[1], *dims[:per_channel]) ** 8
    decay[torch.rand_like(decay) < 0.02] = 0
    gates = {"log_decay": decay.log(), "decay": decay * torch.randn_like(decay).sign()}
    return partial(unifops.gated_delta, qk_l2norm=qk_l2norm, **padding), inputs | ({gate: gates[gate]} if gate else {})


def heads_of(batch, time, keys, heads, dims):
    inputs = {"q": normal(batch, time, heads[0], dims[0]), "k": normal(batch, keys, heads[1], dims[0])}
    return inputs | {"v": normal(batch, keys, heads[1], dims[1]), "sinks": normal(heads[0])}


def attention(form, time=130, keys=None, heads=(3, 1), dims=(22, 19), hidden=None, **options):
    (batch, _, padding), keys = padded(form, time), time if keys is None else keys
    if padding:
        options |= padding | {"key_mask": HOLES[:, :keys]}
    if hidden:
        seen = torch.rand(batch, 1, time, keys) < torch.rand(time, 1).round(decimals=1)
        options["attn_mask"] = seen if hidden == "bool" else normal(1, 1, time, keys).where(seen[:1], -math.inf)
    return partial(unifops.attention, **options), heads_of(batch, time, keys, heads, dims)


def rope_attention(form, time=110, heads=(4, 2), dims=(40, 19), rope=unifops.Rope(36), cached=320, **options):  # noqa: B008
    batch, rows, padding = padded(form, time)
    lengths, offsets = torch.tensor([cached, 5, 0, 7][:rows]).long(), torch.arange(rows) * 1000

    def run(keys, values, **arrays):
        cache = unifops.KVCache(keys, values, lengths, offsets)
        out, cache = unifops.rope_attention(**arrays, rope=rope, cache=cache, **padding, **options)
        used = torch.arange(cache.keys.shape[2])[:, None] < cache.lengths[:, None, None, None]
        return out, cache.keys.where(used, 0), cache.values.where(used, 0)

    cache = {name: normal(rows, heads[1], cached + 9, dim) for name, dim in zip(("keys", "values"), dims, strict=True)}
    return run, heads_of(batch, time, time, heads, dims) | cache


def tabled(batch=2, time=20):
    def run(x, cos, sin):
        return unifops.apply_rope(x, unifops.RopeTable(cos, sin, interleaved=True))

    return run, {"x": normal(batch, time, 3, 40), "cos": normal(1, time, 17), "sin": normal(1, time, 17)}


def rms_norm(*shape):
    return partial(unifops.rms_norm, offset=1.0), {
        "x": normal(*shape),
        "weight": normal(shape[-1]),
        "gate": normal(*shape),
    }


def linear(tokens, inputs=70, outputs=100):
    return unifops.linear, {"x": normal(2, tokens, inputs), "weight": normal(outputs, inputs), "bias": normal(outputs)}


def fp8_linear(tokens, block, packed=False):
    codes, scales = unifops.fp8_quantize(normal(300, 200), block=block, pow2=packed)
    weight = {"codes": codes, "scales": unifops.pack_ue8m0(scales) if packed else scales, "block": block}
    return partial(unifops.fp8_linear, **weight), {"x": normal(tokens, 200), "bias": normal(300)}


FORMS = "whole", "no rows", "lengths", "holes", "packed"
EVERY_OP = {
    "conv": partial(conv, "holes"),
    "delta": partial(delta, "holes"),
    "delta per channel": partial(delta, "packed", gate="decay", per_channel=True),
    "attention": partial(attention, "holes", softcap=3.0),
    "rope_attention": partial(rope_attention, "packed"),
    "apply_rope": lambda: (partial(unifops.apply_rope, rope=unifops.Rope(36)), {"x": normal(2, 20, 3, 40)}),
    "rms_norm": partial(rms_norm, 2, 70, 600),
    "linear": partial(linear, 40),
    "fp8_linear": partial(fp8_linear, 40, (128, 128)),
}
CASES = EVERY_OP | {
    f"{each.func.__name__} {each.args} {each.keywords}": each
    for each in (
        *(partial(op, form) for op in (conv, delta, rope_attention) for form in FORMS),
        *(partial(op, form, time=time) for op in (conv, delta, rope_attention) for form in FORMS for time in (0, 1)),
        partial(conv, "holes", channels=1100, time=140),
        partial(conv, "packed", width=1),
        partial(conv, "packed", width=3, dilation=2, activation=None),
        partial(conv, "holes", width=5, dilation=9, time=400),
        partial(conv, "lengths", dilation=40, time=50),
        partial(delta, "holes", gate=None, qk_l2norm=False),
        partial(delta, "lengths", gate="decay", heads=(1, 3), dims=(128, 80)),
        partial(delta, "holes", per_channel=True, heads=(5, 5), dims=(48, 1)),
        partial(delta, "whole", heads=(4, 8), dims=(1, 33), qk_l2norm=False, gate="decay"),
        partial(delta, "one row", time=700, heads=(1, 2), dims=(256, 380)),  # three segments
        *(partial(attention, form, hidden=hidden) for form in ("whole", "holes") for hidden in (None, "bool", "float")),
        partial(attention, "no rows"),
        partial(attention, "whole", time=0, keys=5),
        partial(attention, "whole", time=5, keys=0),
        partial(attention, "whole", time=90, keys=20),
        partial(attention, "holes", time=3, keys=700),
        partial(attention, "whole", causal=False, keys=200, hidden="float", softcap=2.0, scale=0.7),
        partial(attention, "one row", time=700, heads=(1, 1), window=150, dims=(64, 112)),
        partial(attention, "holes", time=400, window=1),
        partial(rope_attention, "holes", window=70, rope=unifops.Rope(20, interleaved=True)),
        partial(rope_attention, "one row", time=400, heads=(2, 1), dims=(80, 16), rope=unifops.Rope(80)),
        partial(rope_attention, "lengths", causal=False, rope=None),
        partial(tabled),
        partial(tabled, time=0),
        partial(rms_norm, 0, 5),
        partial(rms_norm, 19),
        *(partial(linear, tokens) for tokens in (0, 1, 600)),
        *(partial(fp8_linear, tokens, block) for tokens in (1, 70) for block in ((1, 32), (1, None), (None, None))),
        partial(fp8_linear, 20, (5, 32), packed=True),
    )
}


def prepare(make):
    """The call, its inputs, and a cotangent for each result. Those are exact in every dtype."""
    torch.manual_seed(0)
    function, inputs = make()

    def run(**arrays):
        results = function(**arrays)
        return results if isinstance(results, tuple) else (results,)

    return run, inputs, [torch.randint(-8, 9, each.shape) / 4 for each in run(**inputs)]


def gradients(run, inputs, cotangents, implementation="cpu", wanted=None):
    leaves = {name: each.detach().requires_grad_(name in (wanted or inputs)) for name, each in inputs.items()}
    with unifops.use(implementation):
        results = run(**leaves)
    used = [(out, given.to(out.dtype)) for out, given in zip(results, cotangents, strict=True) if given is not None]
    outs, given = zip(*(pair for pair in used if pair[0].requires_grad), strict=True)
    return torch.autograd.grad(outs, [leaves[name] for name in wanted or inputs], given, materialize_grads=True)


def assert_right(run, inputs, cotangents):
    exact = gradients(run, {name: each.double() for name, each in inputs.items()}, cotangents, "reference")
    dtype = TORCH.to_numpy(next(iter(inputs.values()))).dtype
    for (name, given), found, expected in zip(inputs.items(), gradients(run, inputs, cotangents), exact, strict=True):
        assert (found.shape, found.dtype) == (given.shape, given.dtype)
        error = (found - expected).abs().numpy()
        assert (error <= TOLERANCES["gradients"].bound(expected.numpy(), dtype)).all(), (name, error.max())


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_the_references(name):
    assert_right(*prepare(CASES[name]))


@pytest.mark.parametrize("name", EVERY_OP)
def test_each_gradient_has_the_dtype_of_its_input(name):
    run, inputs, cotangents = prepare(EVERY_OP[name])
    others = {"weight": torch.float64, "bias": torch.float32, "beta": torch.float16, "sinks": torch.float32}
    assert_right(run, {key: each.to(others.get(key, torch.bfloat16)) for key, each in inputs.items()}, cotangents)


LAYOUTS = {
    "last two axes swapped": lambda x: x.mT.contiguous().mT if x.ndim > 1 else x,
    "every axis reversed": lambda x: (turn := lambda y: y.permute(*reversed(range(y.ndim))))(turn(x).contiguous()),
    "between NaNs": lambda x: torch.cat([x * math.nan, x, x * math.nan], dim=-1).chunk(3, dim=-1)[1],
    "every other": lambda x: torch.stack([x, x * math.nan], dim=-1)[..., 0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", EVERY_OP)
def test_strides_change_nothing(name, layout):
    (run, inputs, cotangents), arrange = prepare(EVERY_OP[name]), LAYOUTS[layout]
    found = gradients(run, {key: arrange(each) for key, each in inputs.items()}, list(map(arrange, cotangents)))
    assert_identical(found, gradients(run, inputs, cotangents))


@pytest.mark.parametrize("name", EVERY_OP)
def test_a_cotangent_may_be_broadcast_or_missing(name):
    run, inputs, cotangents = prepare(EVERY_OP[name])
    for kept in range(len(cotangents)):
        sparse = [torch.ones(()).expand_as(each) if at == kept else None for at, each in enumerate(cotangents)]
        dense = [torch.full_like(each, at == kept) for at, each in enumerate(cotangents)]
        assert_identical(gradients(run, inputs, sparse), gradients(run, inputs, dense))


@pytest.mark.parametrize("name", EVERY_OP)
def test_each_gradient_can_be_taken_alone(name):
    run, inputs, cotangents = prepare(EVERY_OP[name])
    alone = [gradients(run, inputs, cotangents, wanted=[key])[0] for key in inputs]
    assert_identical(alone, gradients(run, inputs, cotangents))


@pytest.mark.parametrize("name", EVERY_OP)
def test_bits_do_not_depend_on_the_threads(name):
    (run, inputs, cotangents), found = prepare(EVERY_OP[name]), []
    for count in (1, 2, 13):  # so many that tasks are split
        with TORCH.with_threads(count):
            found.append(gradients(run, inputs, cotangents))
    assert_identical(found[1:], found[:-1])


@pytest.mark.parametrize("op", [conv, delta, attention, rope_attention])
def test_nan_at_padding_never_matters(op):
    run, inputs, cotangents = prepare(partial(op, "holes", time=70))
    clean, padding = gradients(run, inputs, cotangents), torch.from_numpy(~HOLES[:, :70])
    per_token = [each.shape[:2] == padding.shape for each in inputs.values()]
    for each in (*inputs.values(), cotangents[0]):
        if each.shape[:2] == padding.shape:
            each[padding] = math.nan
    assert_identical(gradients(run, inputs, cotangents), clean)
    assert not any(each[padding].any() for each, has_tokens in zip(clean, per_token, strict=True) if has_tokens)


@pytest.mark.parametrize("op", [conv, delta, rope_attention])
def test_nan_in_one_sequence_spoils_no_other(op):
    run, inputs, cotangents = prepare(partial(op, "packed", time=70))
    clean, names = gradients(run, inputs, cotangents), list(inputs)[: 1 if op is conv else 3]
    for each in (*map(inputs.get, names), cotangents[0]):
        each[:, 10:35] = math.nan
    for found, expected in zip(gradients(run, inputs, cotangents)[: len(names)], clean, strict=False):
        assert found[:, 10:35].isnan().any()
        assert_identical((found[:, :10], found[:, 35:]), (expected[:, :10], expected[:, 35:]))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_key_that_no_query_sees_may_hold_anything(poison):
    seen = torch.arange(130).expand(1, 1, 130, 130) % 9 > 0
    run, inputs, cotangents = prepare(partial(attention, "whole", attn_mask=seen, softcap=4.0))
    clean = gradients(run, inputs, cotangents)
    inputs["k"][:, ::9] = inputs["v"][:, ::9] = poison
    assert_identical(gradients(run, inputs, cotangents), clean)
    inputs["k"][0, 128] = math.nan
    assert gradients(run, inputs, cotangents)[0].isnan().any(3).any(2).nonzero().tolist() == [[0, 128], [0, 129]]
