"""All four op families on a padded batch, checked against float64 loops and timed. It needs only the plain install."""

import time
import timeit

import numpy as np

import unifops
from unifops_conformance import oracle

LENGTHS = [256, 100, 1, 0]
TOLERANCE = 2e-6  # of the largest output
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def tokens(*shape):
    """A padded batch. NaN in the padding would show if any op let it through."""
    x = normal(len(LENGTHS), max(LENGTHS), *shape)
    for row, length in zip(x, LENGTHS, strict=True):
        row[length:] = np.nan
    return x


def check(name, run, expected):
    start = time.perf_counter()
    with unifops.explain() as report:
        out = run()
    first_call = time.perf_counter() - start
    error = np.abs(out - expected).max() / np.abs(expected).max()
    if not error < TOLERANCE:
        raise SystemExit(f"{name} is off by {error:.1e}")
    seconds = min(timeit.repeat(run, number=1, repeat=20))
    print(f"{name:<16}{report.calls[0].ran:<6}{error:>9.1e}{seconds * 1e3:>9.2f} ms{first_call:>10.2f} s")


def main():
    print(f"Rows of {LENGTHS} real tokens. A first call compiles its kernel, once per machine.\n")
    print(f"{'op':<16}{'ran':<6}{'error':>9}{'time':>12}{'first call':>12}")

    conv = {"x": tokens(2048), "weight": normal(2048, 4), "activation": "silu", "lengths": LENGTHS}
    check("causal_conv1d", lambda: unifops.causal_conv1d(**conv)[0], oracle.causal_conv1d(**conv)[0])

    q, k, v = tokens(8, 128), tokens(4, 128), tokens(4, 128)
    gates = {"beta": 1 / (1 + np.exp(tokens(4))), "log_decay": -np.abs(tokens(4)) / 10}
    delta = {"q": q[:, :, :4], "k": k, "v": v, **gates, "qk_l2norm": True, "lengths": LENGTHS}
    check("gated_delta", lambda: unifops.gated_delta(**delta)[0], oracle.gated_delta(**delta)[0])

    cache = oracle.append_to_cache(k, v, oracle.Rope(128), lengths=LENGTHS)
    expected = oracle.attend_to_cache(q, oracle.Rope(128), cache, lengths=LENGTHS)
    rope = unifops.Rope(128)
    check("rope_attention", lambda: unifops.rope_attention(q, k, v, rope, lengths=LENGTHS)[0], expected)

    # Projects attention's output, which is zero at padding.
    x, weight, block = expected.astype(np.float32).reshape(*q.shape[:2], -1), normal(512, 1024), (128, 128)
    codes, scales = unifops.fp8_quantize(weight, block=block)
    expected = oracle.fp8_linear(x, *oracle.fp8_quantize(weight, block=block), block=block)
    check("fp8_linear", lambda: unifops.fp8_linear(x, codes, scales, block=block), expected)


if __name__ == "__main__":
    main()
