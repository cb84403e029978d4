"""The names of the axes of every public function's arrays, and the axes along which a call falls apart."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Span: TypeAlias = tuple[int, int]
Names: TypeAlias = tuple[str, ...]


class Signature(NamedTuple):
    """Arrays go by their paths, such as "cache.keys".

    In a list of axes, "|" separates forms of different ranks, "batch?" may have size 1 and then serves every row, and
    "..." is any number of axes, all of them independent.

    Attributes:
        results: The fields of a record count as results of their own.
        independent: Each part of such an axis gives that part of the results.
        summed: The parts of this axis give terms of the result.
    """

    arguments: Mapping[str, str]
    results: tuple[str, ...]
    independent: str = ""
    summed: str | None = None
    differentiable: bool = True


def _cache(path: str, heads: str) -> dict[str, str]:
    parts = {"keys": f"sequences {heads} capacity dim", "values": f"sequences {heads} capacity value_dim"}
    return {f"{path}.{name}": axes for name, axes in (parts | {"lengths": "sequences", "offsets": "sequences"}).items()}


_PADDING = {"lengths": "batch", "mask": "batch time", "cu_seqlens": "offsets"}
_TABLE = dict.fromkeys(("rope.cos", "rope.sin"), "batch? time pairs")
_ROTATION = _TABLE | {"positions": "time | batch? time | sections batch? time"}
_CHANNELS, _CONV_STATE = "batch time channels", "sequences history channels"
_QUERIES, _KEYS, _OUT = "batch time heads dim", "batch time key_heads dim", "batch time heads value_dim"
_DELTA = {"q": _KEYS, "k": _KEYS, "v": _OUT, "beta": "batch time heads", "state": "sequences heads dim value_dim"}
_GATES = dict.fromkeys(("log_decay", "decay"), "batch time heads | batch time heads dim")
_NEW_TOKENS = {"q": _QUERIES, "k": _KEYS, "v": "batch time key_heads value_dim", "sinks": "heads"}
_ALL_TOKENS = _NEW_TOKENS | {"k": "batch keys key_heads dim", "v": "batch keys key_heads value_dim"}
_MASKS = {"mask": "batch time", "key_mask": "batch keys", "attn_mask": "batch? one time keys"}
_MATRIX, _SCALES = "... rows columns", "... row_blocks column_blocks"

SIGNATURES = {
    "causal_conv1d": Signature(
        {"x": _CHANNELS, "weight": "channels width", "bias": "channels", "state": _CONV_STATE} | _PADDING,
        (_CHANNELS, _CONV_STATE),
        "batch channels",
    ),
    "gated_delta": Signature(_DELTA | _GATES | _PADDING, (_OUT, _DELTA["state"]), "batch heads value_dim"),
    "attention": Signature(_ALL_TOKENS | _MASKS, (_OUT,), "batch heads value_dim"),
    "rope_attention": Signature(
        _NEW_TOKENS | _ROTATION | _cache("cache", "key_heads") | _PADDING,
        (_OUT, *_cache("", "key_heads").values()),
        "batch heads value_dim",
    ),
    "keep_last": Signature(_cache("self", "heads"), (*_cache("", "heads").values(),), "batch heads value_dim"),
    "apply_rope": Signature({"x": _QUERIES} | _ROTATION, (_QUERIES,), "batch heads"),
    "fp8_quantize": Signature(
        {"x": _MATRIX, "scales": _SCALES}, (_MATRIX, _SCALES), "rows columns", differentiable=False
    ),
    "fp8_dequantize": Signature({"codes": _MATRIX, "scales": _SCALES}, (_MATRIX,), "rows columns"),
    "fp8_fake_quantize": Signature({"x": _MATRIX}, (_MATRIX,), "rows columns"),
    "fp8_linear": Signature(
        {"x": "... columns", "codes": "rows columns", "scales": "row_blocks column_blocks", "bias": "rows"},
        ("... rows",),
        "rows",
        summed="columns",
    ),
    "linear": Signature(
        {"x": "... columns", "weight": "rows columns", "bias": "rows"}, ("... rows",), "rows", summed="columns"
    ),
    "rms_norm": Signature({"x": "... features", "weight": "features", "gate": "... features"}, ("... features",)),
    "pack_ue8m0": Signature({"scales": "... count"}, ("... packs",)),
    "unpack_ue8m0": Signature({"packed": "... packs"}, ("... count",)),
}

_NEVER_EMPTY = ("heads", "value_dim")


class Group(NamedTuple):
    """Each place on a coarse axis, such as a key head, serves `size` places on the fine `axis`.

    If it is `divisible`, several parts may share one such place.
    """

    axis: str
    size: int
    divisible: bool

    def covering(self, span: Span) -> Span:
        return span[0] // self.size, -(-span[1] // self.size)


class Axes:
    """The axes of one call, given its arguments by path.

    If their shapes do not fit, nothing may be split: the op then sees them whole, and raises its usual error.
    """

    def __init__(self, signature: Signature, values: Mapping[str, Any]) -> None:
        self.packed = values.get("cu_seqlens") is not None
        self.summed, self.differentiable = signature.summed, signature.differentiable
        self.sizes: dict[str, int] = {}
        self.groups: dict[str, Group] = {}
        self.arguments: dict[str, Names] = {}
        self.fit = True
        self._leading: Names = ()
        for path, forms in signature.arguments.items():
            value: Any = values.get(path)
            if hasattr(value, "shape"):
                if path == "scales" and "block" in values:
                    forms = self._scale_forms(forms, value)
                self._read(path, forms, value.shape)
            if "block" in values and "rows" in self.sizes and not self.groups:
                self._read_blocks(values["block"], divisible=values.get("scales") is not None)
        if self.sizes.get("key_heads") and self.sizes.get("heads"):
            self._group("key_heads", Group("heads", max(self.sizes["heads"] // self.sizes["key_heads"], 1), True))
            self.fit &= self.sizes["heads"] % self.sizes["key_heads"] == 0
        self.results = [self._names(form) for form in signature.results]
        self.independent = [*self._leading, *signature.independent.split()]
        if self.packed:  # the one row has no place for each sequence
            self.independent.remove("batch")

    def fine(self, axis: str) -> str:
        return self.groups[axis].axis if axis in self.groups else axis

    def can_cut(self, axis: str, spans: Sequence[Span]) -> bool:
        """Whether each of these spans of a fine axis makes a call of its own, with whole groups or within one."""
        groups = [group for group in self.groups.values() if group.axis == axis and group.size > 1]
        for start, stop in spans:
            if start == stop and (groups or axis in _NEVER_EMPTY):
                return False
            for _, size, divisible in groups:
                whole = start % size == 0 and (stop % size == 0 or stop == self.sizes[axis])
                if not (whole or (divisible and start // size == (stop - 1) // size)):
                    return False
        return self.fit

    def _names(self, form: str) -> Names:
        names = ["batch" if name == "sequences" and not self.packed else name for name in form.split()]
        return (*self._leading, *names[1:]) if names[:1] == ["..."] else tuple(names)

    def _read(self, path: str, forms: str, shape: Sequence[int]) -> None:
        if forms.startswith("...") and not self.arguments:
            self._leading = tuple(f"axis {at}" for at in range(len(shape) - forms.count(" ")))
        for names in map(self._names, forms.split("|")):
            if len(names) == len(shape):
                names = tuple(name if size == 1 else name.rstrip("?") for name, size in zip(names, shape, strict=True))
                self.arguments[path] = names
                for name, size in zip(names, shape, strict=True):
                    self.fit &= bool(self.sizes.setdefault(name, size) == size)
                return
        self.fit = False

    def _read_blocks(self, block: Any, divisible: bool) -> None:
        """A block can be divided once its scale is known."""
        sides = block if isinstance(block, tuple | list) and len(block) == 2 else (0, 0)
        for axis, side in zip(("row", "column"), sides, strict=True):
            if side is None or (isinstance(side, numbers.Integral) and int(side) > 0):
                size = max(self.sizes[f"{axis}s"], 1) if side is None else int(side)
                self._group(f"{axis}_blocks", Group(f"{axis}s", size, divisible))
            else:
                self.fit = False

    def _scale_forms(self, forms: str, scales: Any) -> str:
        if not (self.fit and self.groups):
            return forms
        if math.prod(scales.shape) == 1 == self.sizes["row_blocks"] * self.sizes["column_blocks"]:
            return " ".join(["one"] * len(scales.shape))  # per tensor, any shape will do
        if str(scales.dtype).endswith("int32"):
            self._group("column_packs", Group("columns", 4 * self.groups["column_blocks"].size, False))
            return forms.replace("column_blocks", "column_packs")
        return forms

    def _group(self, name: str, group: Group) -> None:
        self.groups[name] = group
        _, count = group.covering((0, self.sizes[group.axis]))
        self.fit &= bool(self.sizes.setdefault(name, count) == count)
