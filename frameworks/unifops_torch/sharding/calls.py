"""One call to a public function with DTensors: each process makes it on its own parts of the arguments."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from unifops import KVCache, RopeTable
from unifops.checks import Checker
from unifops.splitting.axes import SIGNATURES, Axes, Names
from unifops.splitting.caches import foresee
from unifops.splitting.timeline import ALONG_TIME
from unifops_torch.sharding.plan import Plan

_INTEGERS = ("lengths", "cu_seqlens", "positions", "cache.lengths", "cache.offsets", "self.lengths", "self.offsets")
_FLAGS = ("mask", "key_mask")
_COUNTS = ("lengths", "mask", "cache.lengths")


def run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    op, code = function.__name__, function.__code__
    given = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False))
    if len(given) < len(args) or any(name in given for name in kwargs):
        return function(*args, **kwargs)  # which raises Python's own error
    given |= kwargs
    values = _by_path(given)
    signature = SIGNATURES.get(op)
    paths = [] if signature is None else list(signature.arguments)
    sharded = {path: values[path] for path in paths if isinstance(values.get(path), DTensor)}
    if signature is None or not sharded:
        return _unsharded(function, given)

    check, like = Checker(op), torch.empty(0, device=next(iter(sharded.values())).device)
    check.array("like", like, None)
    for path in (*_INTEGERS, *_FLAGS):
        if isinstance(values.get(path), list | tuple | range | np.ndarray):
            values[path] = check.indices(path.removeprefix("self."), values[path], flags=path in _FLAGS)
    axes = Axes(signature, values)
    allowed = [*axes.independent, *([axes.summed] if axes.summed else []), *(["time"] if op in ALONG_TIME else [])]
    plan = Plan(op, axes, sharded, allowed)
    local = values | plan.parts({path: values[path] for path in paths if hasattr(values.get(path), "shape")})

    if axes.summed and plan.count(axes.summed) > 1 and isinstance(bias := local.get("bias"), Tensor):
        # It is added once. The others keep it in their graphs, so that all take part in summing its gradient.
        local["bias"] = bias.where(torch.tensor(plan.rank(axes.summed) == 0, device=bias.device), 0)
    if op == "rope_attention" and "batch" in plan.cuts:
        return _attend_to_own_rows(function, check, like, plan, given, values, local)
    if plan.count("time") > 1:
        function = partial(ALONG_TIME[op], plan.piece())
    return _assembled(plan, function(**_by_name(given, local)), iter(axes.results))


def _unsharded(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    """`KVCache.empty` takes only a dtype and a device from its array, and a plain cache suits any placement."""
    for name, value in given.items():
        if isinstance(value, DTensor) and name != "like":
            raise TypeError(f"{function.__name__}: {name} must not be a DTensor")
    return function(**given | ({"like": given["like"].to_local()} if "like" in given else {}))


def _attend_to_own_rows(
    function: Callable[..., Any],
    check: Checker,
    like: Tensor,
    plan: Plan,
    given: Mapping[str, Any],
    values: Mapping[str, Any],
    local: Mapping[str, Any],
) -> Any:
    """Left alone, each process would grow the cache to suit its own rows. A DTensor's shards must agree."""
    counts = {path: values[path] for path in _COUNTS if isinstance(values.get(path), DTensor)}
    hidden = {path for path, value in counts.items() if not all(each.is_replicate() for each in value.placements)}
    check.sizes.update(plan.axes.sizes)
    growth = foresee(check, like, {**values, **{path: value.to_local() for path, value in counts.items()}}, hidden)

    out, cache = function(**_by_name(given, local) | ({"donate": False} if growth.grows else {}))
    out, cache = _assembled(plan, (out, growth.applied(check.framework.xp, cache)), iter(plan.axes.results))
    if growth.lengths is not None:  # so that the next call can foresee as well
        cache = cache._replace(lengths=DTensor.from_local(growth.lengths, plan.mesh))
    return out, cache


def _by_path(given: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(given)
    for name, value in given.items():
        if isinstance(value, KVCache | RopeTable):
            values |= {f"{name}.{field}": each for field, each in zip(value._fields, value, strict=True)}
    return values


def _by_name(given: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    def rebuilt(name: str, record: Any) -> Any:
        return type(record)(*(values[f"{name}.{field}"] for field in record._fields))

    records = {name: rebuilt(name, value) for name, value in given.items() if isinstance(value, KVCache | RopeTable)}
    return {name: values[name] for name in given} | records


def _assembled(plan: Plan, result: Any, axes: Iterator[Names]) -> Any:
    if isinstance(result, tuple):
        parts = [_assembled(plan, part, axes) for part in result]
        return KVCache(*parts) if isinstance(result, KVCache) else tuple(parts)
    names = next(axes)
    return None if result is None else plan.whole(names, result)
