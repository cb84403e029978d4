"""Show the frameworks, implementations, processor, threads and cache folder in use."""

import argparse
import platform

import unifops

_NOTABLE_FEATURES = ("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512bf16", "neon", "fullfp16", "bf16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compile", action="store_true", help="first compile every CPU kernel into the cache folder")


def run(arguments: argparse.Namespace) -> int:
    from unifops.cpu import disk_cache, loader, target

    if arguments.compile:
        for kernel in loader.KERNELS:
            print(f"compiling {kernel}", flush=True)
            loader.load(kernel)
    cached = sum(disk_cache.read(kernel) is not None for kernel in loader.KERNELS)
    features = " ".join(filter(target.has, _NOTABLE_FEATURES)) or "baseline"
    print(f"unifops {unifops.__version__} on Python {platform.python_version()}, {platform.system()}")
    print(f"processor  {target.CPU_NAME}: {features}; {target.LANES} floats per vector")
    print(f"threads    {unifops.get_num_threads()}")
    print(f"cache      {disk_cache.folder()} ({cached} of {len(loader.KERNELS)} kernels compiled)")
    if cached < len(loader.KERNELS):
        print(
            "           'unifops info --compile' compiles them ahead of use; UNIFOPS_CACHE_DIR picks a writable folder"
        )
    print("frameworks")
    for name, framework in sorted(unifops.frameworks().items()):
        ops_by_choices: dict[str, list[str]] = {}
        for op in unifops.OPS:
            choices = ", ".join(each.name for each in unifops.implementations(op, framework))
            ops_by_choices.setdefault(choices, []).append(op)
        print(f"  {name} {framework.version}")
        for choices, ops in ops_by_choices.items():
            print(f"    {'every op' if len(ops) == len(unifops.OPS) else ', '.join(ops)}: {choices}")
        if framework.triton is not None:
            print('    triton has not yet passed on a real GPU, so it runs only under unifops.use("triton")')
    return int(arguments.compile and cached < len(loader.KERNELS))
