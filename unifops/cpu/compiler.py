"""Turns a Numba kernel into an object file that exports `int entry(void *frame)` and needs only the C library."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import binding
from numba import config
from numba.core.compiler_lock import global_compiler_lock

from unifops.cpu import target
from unifops.cpu.kernels.pipeline import lower

# Numba's calling convention puts a place for the result and one for an exception before the arguments.
_ENTRY = """
declare i32 @"{name}"(ptr, ptr, i64)

define i32 @entry(ptr %frame) {{
  %result = alloca i64
  %exception = alloca ptr
  store i64 1, ptr %result
  %address = ptrtoint ptr %frame to i64
  call i32 @"{name}"(ptr %result, ptr %exception, i64 %address)
  %value = load i64, ptr %result
  %answer = trunc i64 %value to i32
  ret i32 %answer
}}

!llvm.module.flags = !{{!0}}
!0 = !{{i32 7, !"RtLibUseGOT", i32 1}}
"""


@contextmanager
def _undisturbed() -> Iterator[None]:
    """People disable the JIT to debug their own code, but vector primitives cannot be interpreted.

    And collecting garbage would take a fifth of the time, or more in a process that holds a model.
    """
    disabled, config.DISABLE_JIT, collecting = config.DISABLE_JIT, False, gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        config.DISABLE_JIT = disabled
        if collecting:
            gc.enable()


def compile_kernel(name: str) -> bytes:
    """Compile `module.function` of `unifops.cpu.kernels`."""
    module_name, function_name = name.split(".")
    with global_compiler_lock, _undisturbed():
        function = getattr(importlib.import_module(f"unifops.cpu.kernels.{module_name}"), function_name)
        module, symbol = lower(function, "int64(int64)")

    machine = target.machine()
    module.data_layout = str(machine.target_data)
    module.link_in(binding.parse_assembly(_ENTRY.format(name=symbol)))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != "entry":
            value.linkage = "internal"
    # With RtLibUseGOT, calls to the C library go through a table. The loader reserves no room for what stubs need.
    for function in module.functions:
        if function.is_declaration and not function.name.startswith("llvm."):
            function.add_function_attribute("nonlazybind")
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_interleaving = tuning.slp_vectorization = False  # kernels are unrolled by hand
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))
