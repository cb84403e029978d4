"""The arguments that flash-linear-attention's functions share, checked by name."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from unifops.checks import Checker
from unifops.plugin import Array


def require_unset(check: Checker, get: Callable[[str], Any], reason: str, *names: str) -> None:
    for name in names:
        if (value := get(name)) is not None and value is not False:
            got = repr(value) if isinstance(value, int | float) else f"a {type(value).__name__}"
            raise check.wrong_value(name, f"left unset {reason}", got)


def refuse_unknown(check: Checker, arguments: Mapping[str, Any], keywords: Collection[str] = ()) -> None:
    """Refuse what we have no way to do, and all in `**kwargs` but `keywords`."""
    for name in arguments.get("kwargs", ()):
        if name not in keywords:
            raise TypeError(f"{check.op}: unifops does not support the keyword argument {name!r}")
    require_unset(
        check, arguments.get, "as unifops does not support it", "cp_context", "gv", "use_graph", "max_num_seqs"
    )


def read_offsets(check: Checker, arguments: Mapping[str, Any]) -> Array | None:
    """`cu_seqlens`, or its copy on the host, which spares a wait for the device."""
    offsets, copy = arguments.get("cu_seqlens"), arguments.get("cu_seqlens_cpu")
    if offsets is None:
        require_unset(check, arguments.get, "without cu_seqlens", "cu_seqlens_cpu", "chunk_indices")
    elif copy is not None and offsets.is_cpu and offsets.tolist() != copy.tolist():
        raise check.wrong_value("cu_seqlens_cpu", f"equal to cu_seqlens, {offsets.tolist()}", copy.tolist())
    return offsets if copy is None else copy
