"""The processor that kernels are compiled for, and the vector sizes that suit it.

It is the host's, unless Numba's `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` name another.
"""

import os

from llvmlite import binding

TRIPLE: str = binding.get_process_triple()
CPU_NAME: str = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
FEATURES: str = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if CPU_NAME == "generic" else binding.get_host_cpu_features().flatten()
)
IS_X86 = TRIPLE.startswith("x86_64")


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


LANES = 16 if has("avx512f") else 8
"""Floats per vector. NEON pairs up its 32 registers to look like AVX2's 16."""

REGISTERS = 32 if has("avx512f") else 16

STRIP = 4 * LANES
"""Four vectors: enough independent sums to hide the latency of a multiply-add."""


def machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    reloc, model = ("static" if IS_X86 else "default"), "jitdefault"
    if IS_X86 and "linux" in TRIPLE:  # or each constant in a loop costs a register and an instruction for its address
        reloc, model = "pic", "small"
    return binding.Target.from_triple(TRIPLE).create_target_machine(
        cpu=CPU_NAME, features=FEATURES, opt=3, reloc=reloc, codemodel=model, jit=True
    )
