"""Turns the cases into vectors, one for each call that they make. The oracle answers, and no op is run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unifops.files import DTYPE_CODES, new_folder

from ..cases import CASES, Case
from ..filters import Filters, fits, narrow
from ..trial import Trial
from .answers import Answer, answer, expected_tensors, rounded
from .calls import Call, flatten, numpy_subject
from .files import encode_tensors
from .manifest import EXPECTED, INPUTS, MANIFEST, Vector, encode_manifest

# These try what files cannot hold (memory, Python types, a model's config), or repeat other cases at length.
_LEFT_OUT = (
    "*layout*",
    "*donated",
    "state_with_channels_first",
    "padding/*_list",
    "padding/*_numpy",
    "padding/*_int32",
    "padding/mask_of_integers",
    "from_config",
    "state_outlasts_bfloat16",
    "paddle_fused_dequant/*x????",
)
# A vector's files may take the room of this many elements of its dtype.
_ROOM = 30_000
# Real block and head sizes, and long sequences, need more. They get it in their case's first dtype.
_LARGE = (
    "*block/1x128",
    "*block/128x128",
    "*block/1x32",
    "scale_form/e8m0_bytes",
    "scale_form/packed",
    "short_edge_block",
    "blocks_of_zeros",
    "paddle_fused_dequant/128x256",
    "head_size/128x128",
    "padding/packed_long",
    "span/decode_window",
    "span/prefill",
)
_ALSO_CALLED = {"fp8_dequantize": ("pack_ue8m0", "unpack_ue8m0")}  # ops with no cases of their own


class Source(NamedTuple):
    """One run of a case, whose calls to ``op`` become vectors."""

    case: Case
    op: str
    dtype: str

    @property
    def labels(self) -> dict[str, str]:
        return {"op": self.op, "dtype": self.dtype, "case": self.case.name}


class Recording(NamedTuple):
    vector: Vector
    inputs: bytes
    expected: bytes


@dataclass(frozen=True)
class _Recorder(Trial):
    calls: list[tuple[Call, dict[str, Answer]]] = field(default_factory=list)

    def call(self, op: str, **arguments: Any) -> Any:
        call = flatten(op, arguments)
        answers = answer(call)
        self.calls.append((call, answers))
        return call.result(rounded(answers))

    def expect_refusal(self, *call: Any, **arguments: Any) -> None:
        """How to refuse bad input is a port's own business."""


def select_sources(filters: Filters) -> list[Source]:
    sources = [
        Source(case, op, dtype)
        for cases in CASES.values()
        for case in cases
        if not any(fits(case.name, pattern) for pattern in _LEFT_OUT)
        for op in (case.op, *_ALSO_CALLED.get(case.op, ()))
        for dtype in case.dtypes
        if dtype != "float64" or "dtype" in filters  # few runtimes have it
    ]
    return narrow(sources, filters)


def record(source: Source) -> Iterator[Recording]:
    case, op, dtype = source
    recorder = _Recorder(numpy_subject(), case.op, dtype, case.random())
    case.body(recorder)
    large = dtype == case.dtypes[0] and any(fits(case.name, pattern) for pattern in _LARGE)
    seen = []
    for number, (call, answers) in enumerate(recorder.calls):
        outputs = rounded(answers)
        floats = {x.dtype.name for x in (*call.inputs.values(), *outputs.values()) if "float" in x.dtype.name}
        if call.op != op or floats - {dtype, "float32"}:  # a port of one dtype should need no other
            continue
        inputs, expected = encode_tensors(call.inputs), encode_tensors(expected_tensors(answers))
        small = len(inputs) + len(expected) <= _ROOM * np.dtype(dtype).itemsize
        if (small or large) and (inputs, call.options) not in seen:
            seen.append((inputs, call.options))
            name = f"{op}-{case.name.replace('/', '.')}-{number}-{dtype}"
            dtypes = {output: DTYPE_CODES[x.dtype.name] for output, x in outputs.items()}
            yield Recording(Vector(name, op, case.name, dtype, call.options, dtypes), inputs, expected)


def write(folder: Path, recordings: Iterable[Recording]) -> int:
    """Return the number of bytes written."""
    contents: dict[Path, bytes] = {}
    vectors = []
    for vector, inputs, expected in recordings:
        contents |= {INPUTS / vector.file: inputs, EXPECTED / vector.file: expected}
        vectors.append(vector)
    contents[MANIFEST] = encode_manifest(vectors)
    with new_folder(folder) as draft:
        for path, data in contents.items():
            (draft / path).parent.mkdir(exist_ok=True)
            (draft / path).write_bytes(data)
    return sum(map(len, contents.values()))
