"""The kernels, with a forbidden page against every buffer: arguments, results, tables, token lists and scratch."""

import ctypes
from pathlib import Path

import numpy as np
import test_backward
import torch
from llvmlite import binding

import unifops
from unifops.buffers import extent, numpy_address, numpy_buffer
from unifops.cpu import attention, backward, conv, delta, fp8, launch, norm, rope
from unifops.cpu.frames import Table, View
from unifops.cpu.kernels import team
from unifops.padding import Tokens
from unifops_conformance import conform
from unifops_conformance.guards import EDGES, guarded


def relocating(edge):
    """`launch`, on guarded copies of exactly the bytes that each argument spans."""

    def run(kernel, host, nanoseconds, *arguments):
        copies = {}

        def moved(array, buffer):
            low, high = extent(buffer) if 0 not in buffer[2] else (buffer[0], buffer[0])
            if (low, high) not in copies:
                copies[low, high] = guarded(np.frombuffer(ctypes.string_at(low, high - low), np.uint8), edge)
            return View(array, (numpy_address(copies[low, high]) + buffer[0] - low, *buffer[1:]))

        def relocated(value):
            match value:
                case np.ndarray():
                    return moved(value, numpy_buffer(value))
                case torch.Tensor():
                    return moved(value, host.buffer(value))
                case Table(values) if values is not None:
                    return relocated(values)
                case View():
                    return moved(*value)
                case Tokens() if value.starts is not None:
                    return value._replace(order=guarded(value.order, edge), starts=guarded(value.starts, edge))
            return value

        launch.launch(kernel, host, nanoseconds, *map(relocated, arguments))
        for (low, high), copy in copies.items():
            if copy.tobytes() != ctypes.string_at(low, high - low):
                ctypes.memmove(low, numpy_address(copy), high - low)

    return run


def conform_under_guard(edge):
    """For a process of its own, since it compiles the kernels to take all their scratch from a guarded calloc."""
    team._STACK_SIZE, held, sizes = 0, {}, []

    @ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)
    def calloc(size, count):
        block = guarded(np.zeros(size * count, np.uint8), edge)
        held[numpy_address(block)] = block
        sizes.append(size)
        return numpy_address(block)

    @ctypes.CFUNCTYPE(None, ctypes.c_size_t)
    def free(address):
        held.pop(address, None)

    for name, function in (("calloc", calloc), ("free", free)):
        binding.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    for module in (attention, backward, conv, delta, fp8, norm, rope):
        module.launch = relocating(edge)
    with unifops.explain():  # a replayed call would not come through `launch`
        report = conform(framework="numpy", implementation="cpu", dtype="float32,bfloat16,float16")
        for make in test_backward.CASES.values():
            test_backward.gradients(*test_backward.prepare(make))
        for name in test_backward.EVERY_OP:
            test_backward.test_bits_do_not_depend_on_the_threads(name)
    assert report.ok, str(report)
    assert len(sizes) > len(report.results), "the kernels did not use the guarded calloc"
    assert not held, "scratch leaked"


def test_no_load_or_store_strays(python, tmp_path):
    for edge in EDGES:
        program = f"from test_guard_bands import conform_under_guard; conform_under_guard({edge!r})"
        python(program, PYTHONPATH=Path(__file__).parent, UNIFOPS_CACHE_DIR=tmp_path)
