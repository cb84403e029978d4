"""Plans a conversion from the headers alone, and then carries it out shard by shard."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from unifops.checkpoints.extras import copy_extras
from unifops.checkpoints.folder import CONFIG, INDEX, WEIGHTS, Checkpoint, config_parts, write_object
from unifops.checkpoints.jobs import Copy, Job, Narrow, Widen
from unifops.checkpoints.scales import CODE_DTYPES, describe, read_weights
from unifops.checkpoints.selection import KEPT, matches, select, wide_modules
from unifops.checkpoints.shards import Stored, create_shard, flush
from unifops.files import FileError, new_folder

_USUAL_BLOCKS = 128, 64, 32, 16, 8, 4, 2


class Plan(NamedTuple):
    """`wide` has the reason for each matrix that does not become FP8."""

    jobs: list[Job]
    config: dict[str, Any]
    wide: dict[str, str]


class Outcome(NamedTuple):
    """`errors` has each converted weight's, and `size` is the bytes of all tensors."""

    errors: dict[str, float]
    size: int
    left_behind: list[str]


def plan_fp8(checkpoint: Checkpoint, block: int, pow2: bool, keep: Sequence[str]) -> Plan:
    for tensor in checkpoint.tensors.values():
        if tensor.dtype in CODE_DTYPES:
            raise tensor.error("is already FP8; for other blocks or scales, convert the original model")
    if checkpoint.setting("quantization_config"):
        raise FileError(checkpoint.folder / CONFIG, "has a quantization_config: the model is already quantized")
    for pattern in keep:
        if not any(matches(name, pattern) for name in checkpoint.tensors):
            raise FileError(checkpoint.folder, f"has no tensor that --keep {pattern} matches")
    chosen, wide = select(checkpoint, block, keep)
    if not chosen:
        raise FileError(checkpoint.folder, f"nothing would be converted: {_why_nothing(checkpoint, block, keep)}")
    jobs: list[Job] = [Copy(tensor) for name, tensor in checkpoint.tensors.items() if name not in chosen]
    jobs += [Narrow(matrix, block, pow2) for matrices in chosen.values() for matrix in matrices]
    settings = describe((block, block), wide_modules(checkpoint, wide), pow2)
    return Plan(jobs, checkpoint.config | {"quantization_config": settings}, wide)


def plan_bf16(checkpoint: Checkpoint) -> Plan:
    scaled, others = read_weights(checkpoint)
    config = copy.deepcopy(checkpoint.config)
    for part in config_parts(config):
        part.pop("quantization_config", None)
        part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, "bfloat16")
    return Plan([*map(Copy, others.values()), *map(Widen, scaled.values())], config, {})


def carry_out(plan: Plan, checkpoint: Checkpoint, target: Path) -> Outcome:
    if target.resolve().is_relative_to(checkpoint.folder.resolve()):
        raise FileError(target, f"is within the source {checkpoint.folder}, which is never changed")
    errors: dict[str, float] = {}
    written: dict[str, Stored] = {}
    by_file = defaultdict(list)
    for job in plan.jobs:
        by_file[job.source.file.name].append(job)
    total = sum(job.source.layout.nbytes for job in plan.jobs)
    with new_folder(target) as draft, tqdm(total=total, unit="B", unit_scale=True, mininterval=0.5) as progress:
        left_behind = copy_extras(checkpoint, draft)
        for file, jobs in by_file.items():
            layouts = {name: layout for job in jobs for name, layout in job.outputs().items()}
            written |= create_shard(draft / file, layouts, checkpoint.shards[file].metadata)
            for job in jobs:
                error = job.run(written)
                if not isinstance(job, Copy):
                    errors[job.source.name] = error
                progress.update(job.source.layout.nbytes)
            flush(draft / file)
        size = sum(tensor.layout.nbytes for tensor in written.values())
        if [*checkpoint.shards] != [WEIGHTS]:
            places = {name: written[name].file.name for name in sorted(written)}
            write_object(draft / INDEX, {"metadata": {"total_size": size}, "weight_map": places})
        write_object(draft / CONFIG, plan.config)
    return Outcome(errors, size, left_behind)


def _why_nothing(checkpoint: Checkpoint, block: int, keep: Sequence[str]) -> str:
    def converted(size: int) -> int:
        return sum(checkpoint.tensors[name].layout.nbytes for name in select(checkpoint, size, keep).chosen)

    if converted(best := max(_USUAL_BLOCKS, key=converted)):
        return f"blocks of {block} x {block} divide none of its linear layers; --block {best} fits"
    chosen, wide = select(checkpoint, 1, keep)
    if chosen:
        return "its linear layers have odd sizes, which no block divides"
    return f"no tensor {'outside --keep ' * (KEPT in wide.values())}has a name that unifops knows as a linear layer's"
