"""A Numba pipeline that stops at LLVM IR.

Numba would optimise and emit each function together with everything it calls, over and over up the call tree.
A kernel is optimised and emitted once instead, whole, which is three times as quick.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from llvmlite import binding
from numba import njit, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Unfinished(JITCodeLibrary):  # type: ignore[misc]
    """Collects a function's IR and what it calls. Nothing in it is ever loaded, so it has no addresses."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_functions(self, module: Any) -> None:
        pass

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _Pipeline(Compiler):  # type: ignore[misc]
    def __init__(self, typing_context: Any, context: Any, library: None, *rest: Any) -> None:
        super().__init__(typing_context, context, _Unfinished(context.codegen(), "unifops"), *rest)


def jit(function: Callable[..., Any], *, always_inline: bool) -> Any:
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    compiled = njit(function, pipeline_class=_Pipeline, forceinline=always_inline, error_model="numpy", **options)
    # Numba would compile a function anew for each constant that it is called with. LLVM propagates them anyway.
    template = compiled.get_call_template
    compiled.get_call_template = lambda kinds, keywords: template(tuple(map(types.unliteral, kinds)), keywords)
    return compiled


def lower(function: Any, signature: str) -> tuple[binding.ModuleRef, str]:
    """A module holding the function and all that it calls, and the function's name there."""
    function.compile(signature)
    (result,) = function.overloads.values()
    libraries = [result.library]
    for library in libraries:
        libraries += [each for each in dict.fromkeys(library._linking_libraries) if each not in libraries]
    module = result.library._final_module.clone()
    for library in libraries[1:]:
        module.link_in(library._get_module_for_linking(), preserve=True)
    return module, result.fndesc.mangled_name
