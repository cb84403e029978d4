"""Judges a port's outputs. It goes by the files alone, since the cases change from one release to the next."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unifops.files import DTYPES, FileError, MissingFileError

from ..comparisons import MismatchError
from .calls import Call, numpy_subject
from .files import Tensors, read_tensors
from .manifest import EXPECTED, INPUTS, MANIFEST, Vector
from .mixups import Detective, MixUp


class Outcome(Enum):
    PASSED = "passed"
    WRONG = "wrong"
    UNREADABLE = "unreadable"
    MISSING = "missing"


class Verdict(NamedTuple):
    vector: Vector
    outcome: Outcome
    detail: str = ""
    mixups: Sequence[MixUp] = ()


def check(folder: Path, vectors: Iterable[Vector], outputs_folder: Path) -> Iterator[Verdict]:
    """Raises ``FileError`` for a fault in the vectors, never for one in the outputs."""
    detectives: defaultdict[str, Detective] = defaultdict(Detective)
    for vector in vectors:
        call, path = read_call(folder, vector), outputs_folder / vector.file
        try:
            outputs = _read_outputs(path, vector)
            with np.errstate(all="ignore"):  # outputs may hold anything
                call.judge(outputs)
        except MissingFileError as error:
            yield Verdict(vector, Outcome.MISSING, str(error))
        except FileError as error:
            yield Verdict(vector, Outcome.UNREADABLE, str(error))
        except MismatchError as error:
            yield Verdict(vector, Outcome.WRONG, f"{path}: {error}", detectives[vector.op].explain(call, outputs))
        else:
            yield Verdict(vector, Outcome.PASSED)


@np.errstate(all="ignore")
def read_call(folder: Path, vector: Vector) -> Call:
    """A vector's call, once its files are known to agree, so that a port is not blamed for damage to them."""
    inputs, expected = folder / INPUTS / vector.file, folder / EXPECTED / vector.file
    call, right = Call(vector.op, read_tensors(inputs), vector.options), _read_outputs(expected, vector)
    try:
        numpy_subject().call(call.op, call.arguments)  # the op checks its arguments, and the oracle does not
    except Exception as error:
        raise FileError(inputs, f"is no valid call with its options in {MANIFEST}: {error}") from None
    try:
        call.judge({name: right[name].astype(DTYPES[dtype]) for name, dtype in vector.outputs.items()})
    except Exception as error:
        cause = f"it lists no output {error}" if isinstance(error, KeyError) else error
        raise FileError(expected, f"does not follow from {inputs} and {MANIFEST}: {cause}") from None
    return call


def _read_outputs(path: Path, vector: Vector) -> Tensors:
    tensors = read_tensors(path)
    for name in vector.outputs:
        if name not in tensors:
            raise FileError(path, f"has no tensor {name!r}, only {[*tensors]!s:.200}")
    return {name: tensors[name] for name in vector.outputs}
