"""Turns a Numba kernel into an object file that exports `int entry(void *frame)` and needs only the C library."""

import importlib
from typing import Any

from llvmlite import binding
from numba import config
from numba.core.compiler_lock import global_compiler_lock

from unifops.cpu import target

# Numba's calling convention puts a place for the result and one for an exception before the arguments.
_ENTRY = """
define i32 @entry(ptr %frame) {{
  %result = alloca ptr
  %exception = alloca ptr
  %address = ptrtoint ptr %frame to i64
  %status = call i32 @"{name}"(ptr %result, ptr %exception, i64 %address)
  %raised = icmp sgt i32 %status, 0
  %value = load i32, ptr %result
  %answer = select i1 %raised, i32 1, i32 %value
  ret i32 %answer
}}
"""


def compile_kernel(name: str) -> bytes:
    """Compile `module.function` of `unifops.cpu.kernels`."""
    module_name, function_name = name.split(".")
    with global_compiler_lock:
        # People set this to debug their own Numba code, but vector primitives cannot be interpreted.
        disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
        try:
            function = getattr(importlib.import_module(f"unifops.cpu.kernels.{module_name}"), function_name)
            function.compile("int64(int64)")
        finally:
            config.DISABLE_JIT = disabled
        (result,) = function.overloads.values()
        return _object_file(result.library.get_llvm_str() + _ENTRY.format(name=result.fndesc.mangled_name))


def _object_file(text: str) -> bytes:
    module: Any = binding.parse_assembly(text)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != "entry":
            value.linkage = "internal"
    machine = target.machine()
    passes = binding.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))
