"""Loads kernels into the process. Numba is imported only to compile one that the disk cache lacks."""

import ctypes
import threading
from collections.abc import Callable
from typing import NamedTuple

from unifops.forking import hold_across_fork

KERNELS = (
    "team.launch",
    "team.serve",
    "conv.causal_conv1d",
    "delta.gated_delta",
    "fp8_quantize.quantize",
    "fp8.dequantize",
    "linear.linear",
    "norm.rms_norm",
    "rope.apply_rope",
    "rope.append",
    "attention.attend",
    "conv_backward.causal_conv1d",
    "delta_backward.gated_delta",
    "norm_backward.rms_norm",
    "rope_backward.apply_rope",
    "attention_backward.attend",
)

_loading = hold_across_fork(threading.RLock())


class Binary(NamedTuple):
    """`run` releases the GIL."""

    address: int
    run: Callable[[bytes], int]


_loaded: dict[str, Binary] = {}


def load(name: str) -> Binary:
    """The machine code of `module.function` in `unifops.cpu.kernels`."""
    if name not in _loaded:
        with _loading:
            if name not in _loaded:
                _loaded[name] = _link(_object_code(name))
    return _loaded[name]


def _object_code(name: str) -> bytes:
    from unifops.cpu import disk_cache

    code = disk_cache.read(name)
    if code is None:
        from unifops.cpu.compiler import compile_kernel

        disk_cache.write(name, code := compile_kernel(name))
    return code


def _link(code: bytes) -> Binary:
    from llvmlite import binding

    from unifops.cpu import target

    # llvmlite's own memory manager keeps code and constants in one block, within reach of each other.
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target.machine(), use_lmm=True)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address("entry")
    engine.detach()  # never freed: a daemon thread may still be in this code when the interpreter exits
    return Binary(address, ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(address))
