"""Compiles recorded launches for a GPU that need not be there, and reads what ptxas made of them."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from unifops.cuda.launch import Launch, kernel_named
from unifops.plugin import GPU


class Resources(NamedTuple):
    """Registers and spilled bytes are per thread, and bytes of shared memory per program."""

    registers: int
    spilled: int
    shared_memory: int
    ptx: str


def compiled(launch: Launch, gpu: GPU) -> Any:
    """The binary that Triton would make for this launch, specialised on its arguments by Triton's own rules."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    kernel, target = kernel_named(launch.kernel), GPUTarget("cuda", gpu.capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, launch.options, *bind(*launch.arguments, **launch.options))
    return triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))


def resources(launch: Launch, gpu: GPU) -> Resources:
    """A spill, like an array indexed at run time, takes room on the thread's stack, so that is what counts as one."""
    from triton import knobs

    binary = compiled(launch, gpu)
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(binary.asm["cubin"])
        command = knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = {name: int(count) for name, count in re.findall(r"\b([A-Z]+):(\d+)", report)}
    return Resources(used["REG"], used["STACK"] + used["LOCAL"], binary.metadata.shared, binary.asm["ptx"])
