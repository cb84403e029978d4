"""Export and merge."""

import ml_dtypes
import ndonnx as ndx
import numpy as np
import onnx
import onnxruntime
import pytest

import qwen3_onnx
import unifops
import unifops_onnx
from unifops_onnx import files
from unifops_onnx.graph import subgraphs

ROPE = unifops.Rope(8)


def nodes(graph):
    return [each for node in graph.node for each in (node, *(n for inner in subgraphs(node) for n in nodes(inner)))]


def hybrid(x, weight, lengths, past):
    mixed, _ = unifops.causal_conv1d(x, weight, activation="silu", lengths=lengths)
    q = (
        unifops_onnx.reshape(mixed, (None, None, 2, 8))
        if isinstance(x, ndx.Array)
        else mixed.reshape(*x.shape[:2], 2, 8)
    )
    out, state = unifops.gated_delta(
        q, q, q, beta=abs(q[..., 0]) / 99, log_decay=-abs(q[..., 1]), qk_l2norm=True, lengths=lengths
    )
    out, present = unifops.rope_attention(q, q, out, ROPE, cache=past, lengths=lengths)
    return {"out": out, "codes": unifops.fp8_quantize(x, block=(1, 8))[0], "state": state, "present": present}


def hybrid_inputs(time="time"):
    return {
        "x": ndx.argument(shape=("batch", time, 16), dtype=ndx.float32),
        "weight": ndx.argument(shape=(16, 4), dtype=ndx.float32),
        "lengths": ndx.argument(shape=("batch",), dtype=ndx.int64),
        "past": unifops_onnx.cache_argument(2, 8),
    }


@pytest.mark.parametrize("fused", [False, True])
def test_one_file_serves_every_batch_time_and_past(tmp_path, fused):
    path = unifops_onnx.export(hybrid, hybrid_inputs(), tmp_path / "model.onnx", fused=fused)
    onnx.checker.check_model(path, full_check=True)
    foreign = {node.op_type for node in nodes(onnx.load(path).graph) if node.domain}
    assert foreign == ({"LinearAttention", "RotaryEmbedding", "GroupQueryAttention"} if fused else set())

    session, rng = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    for batch, time, past in ((1, 1, 0), (3, 8, 0), (2, 65, 5), (2, 130, 200), (3, 1, 9)):
        x, weight, keys, values = (
            rng.standard_normal(each, "f4") for each in ((batch, time, 16), (16, 4), *[(batch, 2, past, 8)] * 2)
        )
        lengths, cache = (
            np.array([time, time // 2, 0][:batch]),
            unifops.KVCache(keys, values, rng.integers(0, past + 1, batch)),
        )
        feeds = {"x": x, "weight": weight, "lengths": lengths} | {
            f"past.{name}": each for name, each in zip(cache._fields[:3], cache, strict=False)
        }
        out, codes, state, held, _, totals = session.run(None, feeds)
        expected = hybrid(x, weight, lengths, cache)
        np.testing.assert_allclose(out, expected["out"], atol=1e-5)
        np.testing.assert_allclose(state, expected["state"], atol=1e-5)
        np.testing.assert_array_equal(codes, expected["codes"].view(np.uint8))
        assert (held.shape[2], totals.tolist()) == (past + time, expected["present"].lengths.tolist())


def test_a_graph_does_not_grow_with_time(tmp_path):
    short, long = (
        onnx.load(unifops_onnx.export(hybrid, hybrid_inputs(time), tmp_path / "model.onnx")) for time in (256, 8192)
    )
    assert len(nodes(short.graph)) == len(nodes(long.graph))


def test_heads_that_ndonnx_has_forgotten_still_work():
    def model(x):
        q = ndx.reshape(x, ndx.concat([x.dynamic_shape[:2], ndx.asarray([2, 8])]))
        out, _ = unifops.gated_delta(q, q, q, beta=abs(q[..., 0]) / 99, qk_l2norm=True)
        return unifops.rope_attention(q, q, out, ROPE)[0]

    x = np.random.default_rng(0).standard_normal((2, 70, 16), "f4")
    session = unifops_onnx.session(model, {"x": hybrid_inputs()["x"]}, fused=True)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], model(ndx.asarray(x)).unwrap_numpy(), atol=1e-5)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_qwen3_by_layer_merged_and_in_transformers(monkeypatch, tmp_path, fused, external):
    if external:
        monkeypatch.setattr(files, "LARGEST_FILE", 10_000)
    by_hand, merged, expected = qwen3_onnx.compare(tmp_path, fused)
    for actual, other in ((by_hand, expected), (merged, expected), (merged, by_hand)):
        assert abs(actual - other).max() < 1e-4 * abs(other).max()
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert (tmp_path / "model.onnx.data").exists() == external
    graph = onnx.load(tmp_path / "model.onnx").graph
    per_layer = [f"{number}.{part}" for number in range(3) for part in ("keys", "values", "lengths")]
    assert [each.name for each in graph.input] == [
        "hidden",
        "cos",
        "sin",
        "mask",
        *(f"past.{each}" for each in per_layer),
    ]
    assert [each.name for each in graph.output] == ["logits", *(f"present.{each}" for each in per_layer)]


def linear_file(path, inputs=4, outputs=4, function=lambda weights, x: x @ weights["w"]):
    argument = {"x": ndx.argument(shape=("batch", inputs), dtype=ndx.float32)}
    return unifops_onnx.export(function, argument, path, weights={"w": np.eye(inputs, outputs, dtype="f4") * 2})


def test_a_model_over_two_gigabytes_is_merged_a_layer_at_a_time(python, tmp_path):
    layer = linear_file(tmp_path / "layer.onnx", 4096, 4096)
    printed = python(f"""
        import re, pathlib, numpy as np, onnxruntime, unifops_onnx

        def peak():
            return int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024

        before = peak()
        path = unifops_onnx.merge([{str(layer)!r}] * 33, None, {str(tmp_path / "model.onnx")!r})
        print(peak() - before)
        print(onnxruntime.InferenceSession(path).run(None, {{"x": np.ones((1, 4096), "f4")}})[0].min().item())
    """)
    memory, result = map(float, printed.split())
    size = (tmp_path / "model.onnx.data").stat().st_size
    (tmp_path / "model.onnx.data").unlink()
    assert (size > 2**31, memory < size / 4, result) == (True, True, 2.0**33)


def test_closed_over_weights_an_embedding_and_overwriting_an_input(tmp_path):
    table = np.arange(4000, dtype="f4").reshape(1000, 4)
    ids = {"ids": ndx.argument(shape=("batch",), dtype=ndx.int64)}
    embedding = unifops_onnx.export(lambda ids: ndx.take(ndx.asarray(table), ids, axis=0), ids, tmp_path / "in.onnx")
    layer = linear_file(tmp_path / "layer.onnx")
    merged = unifops_onnx.merge([layer, layer], layer, layer, embedding=embedding)
    np.testing.assert_array_equal(onnxruntime.InferenceSession(merged).run(None, {"ids": [7]})[0], table[[7]] * 8)


def test_files_that_do_not_chain_are_refused_and_nothing_is_lost(tmp_path):
    good, target, text = linear_file(tmp_path / "good.onnx"), tmp_path / "model.onnx", tmp_path / "text.onnx"
    target.write_text("kept")
    text.write_text("version https://git-lfs.github.com/spec/v1")
    forked = linear_file(tmp_path / "forked.onnx", function=lambda weights, x: (x + 1, x + 2))
    for layers, message in (
        ([], "at least one file"),
        (
            [linear_file(tmp_path / "wide.onnx", 5, function=lambda weights, x: x + 1)],
            r"x of .*good.onnx must be \(FLOAT, batchx5\)",
        ),
        ([forked], "forked.onnx must have an input, and one output"),
        ([text], "text.onnx must be an ONNX model"),
    ):
        with pytest.raises(ValueError, match=message):
            unifops_onnx.merge(layers, good, target)
    assert target.read_text() == "kept"


def test_export_refuses_clashing_names(tmp_path):
    with pytest.raises(ValueError, match=r"distinct names, got \['x'\]"):
        linear_file(tmp_path / "model.onnx", function=lambda weights, x: {"x": x})


def test_a_cache_that_drops_tokens_needs_offsets(tmp_path):
    def step(x, past):
        return {"present": unifops.rope_attention(x, x, x, ROPE, cache=past)[1].keep_last(2)}

    x = ndx.argument(shape=("batch", "time", 1, 8), dtype=ndx.float32)
    with pytest.raises(ValueError, match="offsets=True"):
        unifops_onnx.session(step, {"x": x, "past": unifops_onnx.cache_argument(1, 8)})
    session = unifops_onnx.session(step, {"x": x, "past": unifops_onnx.cache_argument(1, 8, offsets=True)})
    values = np.ones((1, 3, 1, 8), "f4")
    cache = expected = unifops.KVCache.empty(1, 1, 0, 8, like=values)._replace(offsets=np.array([0]))
    for _ in range(2):
        cache = unifops.KVCache(
            *session.run(None, {"x": values} | {f"past.{name}": each for name, each in cache._asdict().items()})
        )
        expected = step(values, expected)["present"]
    np.testing.assert_allclose(cache.keys[:, :, :2], expected.keys[:, :, :2], atol=1e-6)
    assert cache.offsets.tolist() == [4]


def test_other_tools_files_keep_packed_and_nested_external_weights(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        layer (float[8] x) => (float[8] y) {
            one = Constant <value_float = 1.0> ()
            yes = Constant <value = bool {1}> ()
            wide = DequantizeLinear(packed, one)
            sum = Add(x, wide)
            y = If(yes) <
                then_branch = then () => (float[8] a) { a = Mul(sum, nested) },
                else_branch = otherwise () => (float[8] b) { b = Identity(sum) }
            >
        }
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(8).astype(ml_dtypes.int4), "packed"))
    subgraphs(model.graph.node[-1])[0].initializer.append(onnx.numpy_helper.from_array(np.full(8, 2, "f4"), "nested"))
    (tmp_path / "theirs").mkdir()
    onnx.save(model, layer := tmp_path / "theirs" / "layer.onnx", save_as_external_data=True, size_threshold=0)
    merged = unifops_onnx.merge([layer, layer], None, tmp_path / "model.onnx")
    np.testing.assert_array_equal(
        onnxruntime.InferenceSession(merged).run(None, {"x": np.zeros(8, "f4")})[0], np.arange(8) * 6
    )
