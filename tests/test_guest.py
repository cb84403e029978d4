"""unifops lives in other people's processes."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unifops
from unifops.cpu import disk_cache, loader

# Large enough for threads. Each token's output is the number of taps that it has behind it.
PRELUDE = """
        import numpy as np, unifops

        def check(wrap=np.asarray):
            x, weight = wrap(np.ones((1, 256, 2048), np.float32)), wrap(np.ones((2048, 4), np.float32))
            out = np.asarray(unifops.causal_conv1d(x, weight)[0])
            assert (out[0, :3].T == [1, 2, 3]).all() and (out[0, 3:] == 4).all()
"""
CONV_KERNELS = "team.launch", "team.serve", "conv.causal_conv1d"


@pytest.fixture(autouse=True, scope="module")
def _compiled():
    for kernel in CONV_KERNELS:
        loader.load(kernel)


def test_importing_loads_no_framework_and_no_compiler(python):
    loaded = python("import sys, unifops; print(*sys.modules)").split()
    assert not {
        "numba",
        "llvmlite",
        "torch",
        "array_api_strict",
        "array_api_compat",
        "onnxruntime",
        "jax",
        "mlx",
        "paddle",
    } & set(loaded)


def test_a_cached_kernel_needs_neither_numba_nor_other_frameworks(python):
    loaded = python(f"{PRELUDE}\n        import sys; check(); print(*sys.modules)").split()
    assert not {"numba", "ml_dtypes", "torch", "array_api_strict"} & set(loaded)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("wrap", ["np.asarray", "torch.from_numpy"])
def test_children_of_a_process_that_used_threads(python, method, wrap):
    python(f"""{PRELUDE}
        import multiprocessing
        {"import torch" * wrap.startswith("torch")}

        def child():
            check({wrap})

        if __name__ == "__main__":
            child()
            multiprocessing.set_start_method("{method}")  # raises if anything has fixed it already
            children = [multiprocessing.Process(target=child, daemon=True) for _ in range(2)]
            [each.start() for each in children], [each.join(120) for each in children]
            assert [each.exitcode for each in children] == [0, 0]
            child()
    """)


def test_a_child_that_imports_unifops_after_torch_used_threads(python):
    python(f"""
        import os, signal, torch
        torch.ones(1 << 22).exp()
        if os.fork():
            raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
        signal.alarm(120){PRELUDE}
        check(torch.from_numpy)
    """)


def test_a_fork_while_another_thread_runs_kernels(python):
    python(f"""{PRELUDE}
        import os, signal, threading

        def keep_checking():
            while True:
                check()

        threading.Thread(target=keep_checking, daemon=True).start()
        for _ in range(10):
            if not os.fork():
                signal.alarm(120)
                check()
                os._exit(0)
            assert os.wait()[1] == 0
    """)


def test_python_threads_get_their_own_results(array):
    inputs = [(array(1, 40, 2, 64), array(1, 40, 4, 64), array(1, 40, 4) / 4) for _ in range(8)]

    def run(arguments):
        k, v, beta = arguments
        out, _ = unifops.gated_delta(k, k, v, beta=beta, qk_l2norm=True)
        return np.asarray(unifops.attention(out, k, k))

    expected = [run(each) for each in inputs]
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(list(pool.map(run, inputs * 25)), expected * 25)


@pytest.mark.parametrize("count", [1, 3])
def test_torch_keeps_its_thread_count(python, count):
    printed = python(f"""{PRELUDE}
        import torch
        torch.set_num_threads({count})
        check(), check(torch.from_numpy), unifops.set_num_threads(2), check(torch.from_numpy)
        print(torch.get_num_threads())
    """)
    assert printed == str(count)


@pytest.mark.parametrize(("variables", "helpers"), [({"UNIFOPS_NUM_THREADS": 1}, 0), ({"NUMBA_NUM_THREADS": 3}, 2)])
def test_the_environment_sets_the_thread_count(python, variables, helpers):
    source = f"{PRELUDE}\n        import threading; check(); print(threading.active_count() - 1)"
    assert python(source, **{"UNIFOPS_NUM_THREADS": None} | variables) == str(helpers)


def test_an_unwritable_home_and_a_disabled_jit(python):
    # Not even root can make a folder under a file.
    python(
        f"{PRELUDE}\n        check()", HOME=os.devnull, XDG_CACHE_HOME=None, UNIFOPS_CACHE_DIR=None, NUMBA_DISABLE_JIT=1
    )


def test_processes_that_start_at_once_leave_a_whole_cache(python, monkeypatch, tmp_path):
    monkeypatch.setenv("UNIFOPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UNIFOPS_NUM_THREADS", "2")
    python(f"""
        import os
        children = []
        while len(children) < 4 and (child := os.fork()):
            children.append(child)
        if len(children) == 4:
            raise SystemExit(any(os.waitpid(each, 0)[1] for each in children)){PRELUDE}
        check()
    """)
    assert len(list(disk_cache.folder().iterdir())) == len(CONV_KERNELS)
    assert all(map(disk_cache.read, CONV_KERNELS))


def test_a_damaged_cache_is_rebuilt(python, monkeypatch, tmp_path):
    codes = {kernel: disk_cache.read(kernel) for kernel in CONV_KERNELS}
    monkeypatch.setenv("UNIFOPS_CACHE_DIR", str(tmp_path / "cache"))
    for kernel, code in codes.items():
        disk_cache.write(kernel, code)
    (entry,) = disk_cache.folder().glob("conv*")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert disk_cache.read("conv.causal_conv1d") is None
    python(f"{PRELUDE}\n        check()")
    assert disk_cache.read("conv.causal_conv1d")


def test_offsets_past_two_to_the_31(tmp_path):
    stride, rng = 2**31 + 64, np.random.default_rng(0)
    memory = np.memmap(tmp_path / "sparse", np.float16, "w+", shape=stride + 4096)
    near = rng.standard_normal((2, 2, 2, 32)).astype(np.float16)
    ops = [
        lambda x: unifops.causal_conv1d(x[:, :, 0], x[0, :, 0].T)[0],
        lambda x: unifops.gated_delta(x, x, x, beta=x[..., 0], qk_l2norm=True)[0],
        lambda x: unifops.apply_rope(x, unifops.Rope(32)),
        lambda x: unifops.attention(x, x, x),
        lambda x: unifops.rope_attention(x, x, x, None, cache=unifops.KVCache(x, x, [1, 2]))[0],
        lambda x: unifops.fp8_fake_quantize(x[:, :, 0], block=(1, 16)),
        lambda x: unifops.fp8_dequantize(x.view(np.uint8)[:, :, 0], x[..., 0, :1], block=(1, None), format="e5m2"),
        lambda x: unifops.fp8_linear(
            x[:, 0, 0], x.view(np.uint8)[0, :, 0, ::2], x[0, :, 0, :1], block=(1, None), format="e5m2"
        ),
    ]
    for axis in range(3):
        strides = [2 * stride if index == axis else each for index, each in enumerate(near.strides)]
        far = np.ndarray(near.shape, near.dtype, memory, strides=strides)
        far[...] = near
        with unifops.use("cpu"):
            for op in ops:
                np.testing.assert_array_equal(op(far), op(near))


def test_an_output_of_more_than_two_to_the_31_elements():
    rows = np.broadcast_to(np.float32([1, 2, 448] * 342)[:1024], (2**21 + 3, 1024))
    codes, scales = unifops.fp8_quantize(rows, block=(1, None))
    np.testing.assert_array_equal(codes[-3:].astype(np.float32), rows[-3:])
    assert (scales == 1).all()
