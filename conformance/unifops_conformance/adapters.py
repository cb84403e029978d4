"""Subjects that are no unifops plugin: a plain function, and a whole layer with a cache of its own."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import unifops

from .cases.batches import Batch
from .cases.catalog import Arguments
from .comparisons import require
from .discovery import framework_named
from .laws import Profile
from .oracle import PADDINGS, Array
from .subject import Subject
from .trial import Trial

_FOLLOWING_TOKENS = 3


class _Adapter(Subject):
    registered = False

    def __init__(
        self, op: str, function: Callable[..., Any], framework: str, dtypes: Sequence[str], name: str | None
    ) -> None:
        kind, name = type(self).__name__, name or getattr(function, "__name__", "function")
        if set(name) & set(",*?[/") or name != name.strip():
            raise ValueError(f"{kind}: name must serve as a filter, so without any of , * ? [ /, got {name!r}")
        super().__init__(framework_named(framework), name)
        if isinstance(dtypes, str) or not dtypes or not set(dtypes) <= set(self.dtypes):
            raise ValueError(f"{kind}: dtypes must be among {self.dtypes}, got {dtypes!r}")
        self.op, self.dtypes, self._function = op, tuple(dtypes), function
        self._own = inspect.signature(function).parameters

    def _run(self, *args: Any, **keywords: Any) -> Any:
        try:
            return self._function(*args, **keywords)
        except NotImplementedError as error:
            raise self._declined(str(error) or "raised NotImplementedError") from error

    def _declined(self, reason: str) -> unifops.DeclinedError:
        return unifops.DeclinedError(self.op, self.implementation, reason)


class Function(_Adapter):
    """A function with the keywords and results of one of the ops. It gets all the cases and laws of that op.

    A call is declined if it needs a keyword that the function lacks, or if the function raises NotImplementedError.

    Args:
        op: The name of the op.
        function: What to check.
        framework: Whose arrays it takes and returns.
        dtypes: The dtypes to try.
        name: Its name in reports; the function's own if omitted.
        validates: Whether it refuses bad input. Otherwise it is given none, and those checks count as declined.
        differentiable: Whether the framework can take its gradients.
        reproducible: Whether it promises a row the same bits whatever the thread count and the rest of the batch.
    """

    def __init__(
        self,
        op: str,
        function: Callable[..., Any],
        *,
        framework: str = "numpy",
        dtypes: tuple[str, ...] = ("float32",),
        name: str | None = None,
        validates: bool = False,
        differentiable: bool = False,
        reproducible: bool = False,
    ) -> None:
        if op not in unifops.OPS:
            raise ValueError(f"Function: op must be one of {', '.join(unifops.OPS)}, got {op!r}")
        super().__init__(op, function, framework, dtypes, name)
        self._validates, self._differentiable, self._reproducible = validates, differentiable, reproducible
        signature = inspect.signature(getattr(unifops, op))
        self._defaults = {name: each.default for name, each in signature.parameters.items()}

    def profiles(self, of_every_op: Sequence[Profile]) -> list[Profile]:
        (profile,) = (each for each in of_every_op if each.op == self.op)
        return [replace(profile, paddings=tuple(form for form in profile.paddings if self._takes(form)))]

    def reproducible(self, op: str) -> bool:
        return self._reproducible

    def invoke(self, op: str, arguments: Arguments) -> Any:
        if op != self.op:  # a case may prepare its input with another op
            return getattr(unifops, op)(**arguments)
        return self._run(**self._keywords(arguments))

    def require_refusal(self, op: str, what: str, arguments: Arguments) -> None:
        if not self._validates and op == self.op:
            raise self._declined("is not said to refuse bad input (validates=True)")
        self._refusal(op, what, arguments)

    def gradients(self, loss: Callable[..., Any], arrays: list[Any]) -> list[Any]:
        if not self._differentiable:
            raise self._declined("is not said to have gradients (differentiable=True)")
        return super().gradients(loss, arrays)

    def _takes(self, name: str) -> bool:
        return name in self._own or any(each.kind is each.VAR_KEYWORD for each in self._own.values())

    def _keywords(self, arguments: Arguments) -> Arguments:
        """What the case gave, and the op's defaults for whatever else the function names."""
        for name, value in arguments.items():
            default = self._defaults[name]
            # Donation is a permission, which a function may leave unused.
            if not (self._takes(name) or name == "donate" or (type(value) is type(default) and value == default)):
                raise self._declined(f"takes no {name}")
        named = {name: default for name, default in self._defaults.items() if name in self._own}
        return named | {name: value for name, value in arguments.items() if self._takes(name)}


@dataclass(frozen=True)
class _History:
    """Stands for a layer's cache: the calls that made it, and the output that it gives for some further tokens."""

    calls: tuple[Arguments, ...]
    following: Array


class Layer(_Adapter):
    """A causal layer with a cache of any kind. It has no oracle, so it is held to the laws that compare it with itself.

    Two caches count as equal if they give the next few tokens the same output.

    Args:
        forward: ``forward(x, cache, mask=None)`` returns the output and the cache, which is None at first and may be
            updated in place. ``x`` is ``[batch, time, width]``. Padding comes in whichever of ``mask``, ``lengths``
            and ``cu_seqlens`` it has keywords for.
        width: The size of a token.
        framework: Whose arrays it takes and returns.
        dtype: The dtype of ``x``.
        name: Its name in reports; the function's own if omitted.
    """

    def __init__(
        self,
        forward: Callable[..., tuple[Any, Any]],
        *,
        width: int,
        framework: str = "numpy",
        dtype: str = "float32",
        name: str | None = None,
    ) -> None:
        super().__init__("layer", forward, framework, (dtype,), name)
        self._following = np.random.default_rng(0).normal(size=(_FOLLOWING_TOKENS, 1, 1, width)).astype(dtype)
        self._paddings, self._cache = tuple(form for form in PADDINGS if form in self._own), None
        if not self._paddings and (others := list(self._own)[2:]):
            raise ValueError(f"Layer: padding must come as mask, lengths or cu_seqlens, got {', '.join(others)}")

    def profiles(self, of_every_op: Sequence[Profile]) -> list[Profile]:
        def draw(trial: Trial, batch: Batch) -> Arguments:
            return {"x": trial.normal(*batch.shape, self._following.shape[-1])}

        return [Profile(self.op, draw, ("x",), (), ("out", "cache"), "cache", self._paddings or ("mask",), splits=True)]

    def reproducible(self, op: str) -> bool:
        return False

    def call(self, op: str, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Make the cache afresh from its history, so that it need not be copied or even understood."""
        latest = {name: value for name, value in arguments.items() if name != "cache"}
        calls = (*(arguments["cache"].calls if "cache" in arguments else ()), latest)
        rows = len(latest["cu_seqlens"]) - 1 if "cu_seqlens" in latest else len(latest["x"])
        self._cache = None
        outputs = [self._step(each) for each in (*calls, *({"x": x.repeat(rows, 0)} for x in self._following))]
        following = np.concatenate(outputs[len(calls) :], axis=1)
        # With no oracle, a layer that always gave NaN, or always the same, would agree with itself.
        values = following.astype(np.float64)
        require(np.isfinite(values).all(), "the output for the tokens that follow holds NaN or an infinity")
        require(np.ptp(values, axis=1).any(), "the output is the same for different tokens")
        return (outputs[len(calls) - 1], _History(calls, following)), arguments

    def invoke(self, op: str, arguments: Arguments) -> Any:
        if "mask" in arguments and not self._paddings:
            raise self._declined("takes no mask, lengths or cu_seqlens")
        result = self._run(arguments["x"], self._cache, **{form: arguments.get(form) for form in self._paddings})
        require(isinstance(result, tuple) and len(result) == 2, "expected a tuple (out, cache)")
        out, self._cache = result
        return out

    def _step(self, arguments: Arguments) -> Any:
        return super().call(self.op, arguments)[0] if arguments["x"].size else arguments["x"]
