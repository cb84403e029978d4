"""Just enough of ggml's C interface to build a graph and run it on the CPU."""

import ctypes
import weakref
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from unifops.plugin import HostArray
from unifops_bench.contenders import Run, aligned_copy
from unifops_numpy import aligned_empty

Tensor = ctypes.c_void_p

_TYPES = {"float32": 0, "float16": 1, "int32": 26, "int64": 27, "bfloat16": 30}
_DESCRIPTIONS_BYTES = 1 << 20


class _ContextOptions(ctypes.Structure):
    _fields_ = ("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool)


@cache
def load(folder: Path) -> ctypes.CDLL:
    """Raises ValueError."""
    found = [path for suffix in ("so", "dylib") if (path := folder / f"libggml-cpu.{suffix}").is_file()]
    if not found:
        raise ValueError(f"--ggml must be a folder with libggml-cpu.so or libggml-cpu.dylib, got {folder}")
    try:
        library = ctypes.CDLL(str(found[0].resolve()))
        library.ggml_version.restype = ctypes.c_char_p
    except (AttributeError, OSError) as error:
        raise ValueError(f"--ggml: {error}") from None
    return library


class Graph:
    """Shapes are in NumPy's order, the reverse of ggml's. Python ints are passed as 64 bits, and floats as 32."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._library, self._inputs = library, list[HostArray]()
        self._context = self.call("init", _ContextOptions(_DESCRIPTIONS_BYTES, None, True))
        self._backend, self._graph = self.call("backend_cpu_init"), self.op("new_graph")
        self.call("backend_cpu_set_n_threads", self._backend, threads)
        self._own("free", self._context)
        self._own("backend_free", self._backend)

    def call(self, name: str, *arguments: Any) -> Tensor:
        function = self._library[f"ggml_{name}"]
        function.restype = Tensor
        scalars: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_float}
        return Tensor(function(*(scalars[type(each)](each) if type(each) in scalars else each for each in arguments)))

    def op(self, name: str, *arguments: Any) -> Tensor:
        return self.call(name, self._context, *arguments)

    def tensor(self, array: HostArray) -> Tensor:
        sizes = (ctypes.c_int64 * array.ndim)(*reversed(array.shape))
        return self._place(self.op("new_tensor", _TYPES[array.dtype.name], array.ndim, sizes), aligned_copy(array))

    def compute(self, tensor: Tensor) -> None:
        """Have each run compute this, before whatever is added later."""
        self.call("build_forward_expand", self._graph, tensor)

    def finish(self, out: Tensor) -> tuple[HostArray, Run]:
        """The float32 values of `out`, and a call that fills them. All memory is allocated here."""
        values = aligned_empty((self.call("nelements", out).value or 0,), np.dtype(np.float32))
        self.compute(self._place(out, values))
        self._own("backend_buffer_free", self.call("backend_alloc_ctx_tensors", self._context, self._backend))
        compute = self._library.ggml_backend_graph_compute

        def run() -> None:
            if status := compute(self._backend, self._graph):
                raise RuntimeError(f"ggml failed with status {status}")

        return values, run

    def _place(self, tensor: Tensor, memory: HostArray) -> Tensor:
        self._inputs.append(memory)
        buffer = self.call("backend_cpu_buffer_from_ptr", memory.ctypes.data, memory.nbytes)
        self._own("backend_buffer_free", buffer)
        self.call("backend_tensor_alloc", buffer, tensor, memory.ctypes.data)
        return tensor

    def _own(self, release: str, pointer: Tensor) -> None:
        weakref.finalize(self, self._library[f"ggml_{release}"], pointer)
