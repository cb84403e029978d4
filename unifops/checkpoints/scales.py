"""Pairs the FP8 tensors of anyone's checkpoint with their scales, and says what block each scale covers."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from unifops.checkpoints.folder import CONFIG, Checkpoint
from unifops.checkpoints.shards import Stored
from unifops.files import FileError
from unifops.float8 import FORMATS
from unifops.ops.fp8 import Block
from unifops.plugin import FLOATS

SCALE_SUFFIX = "_scale_inv"
CODE_DTYPES = {each.dtype for each in FORMATS.values()}

_SCALE_DTYPES = (*FLOATS, "float8_e8m0fnu", "uint8")
_METHODS = "fp8", "fbgemm_fp8", "compressed-tensors"
# For hardware that also narrows activations or the cache, which we never do.
_ACTIVATION_SCALES = "activation_scale", "input_scale", "input_scale_ub", "qscale_act", "k_scale", "v_scale", "kv_scale"


class Scaled(NamedTuple):
    """An FP8 weight. `scales` has the shape that the ops expect for `block`."""

    codes: Stored
    scales: Stored
    block: Block


def read_weights(checkpoint: Checkpoint) -> tuple[dict[str, Scaled], dict[str, Stored]]:
    """The FP8 weights and the other tensors, by name. Scales are in neither."""
    block, tensors = _declared_block(checkpoint), checkpoint.tensors
    scaled = {}
    for name, tensor in tensors.items():
        scales = next((tensors[each] for each in _scale_names(tensor) if each in tensors), None)
        if scales and tensor.dtype not in CODE_DTYPES:
            raise tensor.error(f"has the scales {scales.name}, but is {tensor.dtype} and not FP8")
        if scales:
            scaled[name] = _pair(tensor, scales, block)
        elif tensor.dtype in CODE_DTYPES:
            raise tensor.error(f"is FP8, but its scales {name}{SCALE_SUFFIX} are missing")
    if not scaled:
        raise FileError(checkpoint.folder, "has no FP8 weights; `unifops convert SRC DST --to fp8` makes them")
    paired = {*scaled, *(each.scales.name for each in scaled.values())}
    others = {name: each for name, each in tensors.items() if name not in paired}
    for name, tensor in others.items():
        if name.endswith((SCALE_SUFFIX, ".weight_scale", ".weight_zero_point")):
            raise tensor.error("is not the scale of any FP8 weight")
    return scaled, {name: each for name, each in others.items() if name.rpartition(".")[2] not in _ACTIVATION_SCALES}


def describe(block: Block, wide_modules: Iterable[str], pow2: bool = False) -> dict[str, Any]:
    """The `quantization_config` of the DeepSeek and Qwen layout."""
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": None if None in block else list(block),
        **({"scale_fmt": "ue8m0"} if pow2 else {}),
        "modules_to_not_convert": sorted({"lm_head", *wide_modules}),  # a tied head has no tensor of its own
    }


def _scale_names(tensor: Stored) -> list[str]:
    names, module = [tensor.name + SCALE_SUFFIX], tensor.name.removesuffix("weight")
    if tensor.dtype not in FLOATS:  # beside a wide weight, these would be parameters of the model
        names += f"{tensor.name}_scale", f"{module}scale", f"{module}qscale_weight"
    return names


def _declared_block(checkpoint: Checkpoint) -> Block:
    path, settings = checkpoint.folder / CONFIG, checkpoint.setting("quantization_config") or {"quant_method": "fp8"}
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method not in _METHODS:
        raise FileError(path, f"has the quant_method {method!r}, and unifops reads only {', '.join(_METHODS)}")
    block = settings.get("weight_block_size", (128, 128))
    if method == "compressed-tensors":
        if settings.get("format") != "float-quantized" or settings.get("transform_config"):
            raise FileError(path, "unifops reads compressed-tensors only as float-quantized, without transforms")
        match settings.get("config_groups"):
            case {"group_0": {"weights": {"block_structure": block}}}:
                pass
    match block:
        case None:
            return None, None
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise FileError(path, f"weight_block_size must be two positive integers or null, got {block!r}")


def _pair(codes: Stored, scales: Stored, declared: Block) -> Scaled:
    if len(codes.shape) < 2 or not all(codes.shape):
        raise codes.error(f"is FP8, but its shape {codes.shape} is not that of matrices")
    if scales.dtype not in _SCALE_DTYPES:
        raise scales.error(f"must be floats or E8M0 bytes, got {scales.dtype}")
    *stack, rows, columns = codes.shape
    grid = (*stack, -(-rows // (declared[0] or rows)), -(-columns // (declared[1] or columns)))
    if scales.shape == grid:
        return Scaled(codes, scales, declared)
    # Only these two can be told from a shape: the size of short-edged blocks cannot.
    if math.prod(scales.shape) == math.prod(stack):
        return Scaled(codes, replace(scales, shape=(*stack, 1, 1)), (None, None))
    if scales.shape in ((*stack, rows, 1), (*stack, rows)):
        return Scaled(codes, replace(scales, shape=(*stack, rows, 1)), (1, None))
    raise scales.error(f"must be {grid} for {CONFIG}'s blocks of {declared} in {codes.shape}, got {scales.shape}")
