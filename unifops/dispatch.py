"""Picks the implementation of each call, and lets callers force or see that choice."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unifops.gradients import derivative
from unifops.plugin import Array, Call, Derivative, Implementation
from unifops.registry import implementation_names, implementations


class DeclinedError(RuntimeError):
    """The implementation that `use` forces cannot take a call, or no implementation can."""

    def __init__(self, op: str, implementation: str, reason: str) -> None:
        super().__init__(op, implementation, reason)
        self.op, self.implementation, self.reason = op, implementation, reason

    def __str__(self) -> str:
        return f"{self.op}: implementation {self.implementation!r} declined: {self.reason}"


class Decision(NamedTuple):
    """What became of every candidate for one call. `ran` is None if none would take it."""

    op: str
    circumstances: str
    ran: str | None
    outcomes: tuple[tuple[str, str], ...]

    def __str__(self) -> str:
        lines = (f"  {name:<10} {outcome}" for name, outcome in self.outcomes)
        return "\n".join((f"{self.op} on {self.circumstances}", *lines))


@dataclass
class Report:
    """The decisions made inside an `explain` block, in order. Printing it groups those that are alike."""

    calls: list[Decision] = field(default_factory=list)

    def __str__(self) -> str:
        counts: dict[Decision, int] = {}
        for decision in self.calls:
            counts[decision] = counts.get(decision, 0) + 1
        blocks = (str(each).replace("\n", f" ({n} calls)\n" if n > 1 else "\n", 1) for each, n in counts.items())
        return "\n".join(blocks) or "no unifops calls"


class _Choice(NamedTuple):
    name: str | None = None
    fallback: bool = True


class _Scope(NamedTuple):
    choice: _Choice = _Choice()
    reports: tuple[Report, ...] = ()


_UNSCOPED = _Scope()
_scope = ContextVar("unifops.scope", default=_UNSCOPED)
current_scope = _scope.get
_open_scopes: list[None] = []  # lets a traced call skip the ContextVar, which torch.compile cannot read


@contextmanager
def _entered(scope: _Scope) -> Iterator[None]:
    token = _scope.set(scope)
    _open_scopes.append(None)
    try:
        yield
    finally:
        _open_scopes.pop()
        _scope.reset(token)


@contextmanager
def use(name: str, *, fallback: bool = False) -> Iterator[None]:
    """Force one implementation in this thread or task. Each op then runs it or raises `DeclinedError`.

    With `fallback`, a call that it declines goes wherever it otherwise would.
    """
    if name not in (known := implementation_names()):
        raise ValueError(f"use: name must be one of {', '.join(map(repr, known))}, got {name!r}")
    with _entered(_scope.get()._replace(choice=_Choice(name, fallback))):
        yield


@contextmanager
def explain() -> Iterator[Report]:
    """Record what runs for each call in this thread or task, and why every other candidate does not."""
    report, outer = Report(), _scope.get()
    with _entered(outer._replace(reports=(*outer.reports, report))):
        yield report


def dispatch(call: Call, arguments: Any) -> Any:
    """Run the preferred implementation that accepts the call. Its failure is the call's failure."""
    if call.traced and call.framework.stages(call):
        return call.framework.stage(call, arguments)
    chosen = _preferred(call, arguments)
    if not (call.needs_grad and chosen.backward):
        return chosen.run(call, arguments)
    functions, arrays = derivative(chosen, _reference(call), call, arguments)
    outputs = call.framework.attach(functions, list(arrays.values()))
    return outputs if len(outputs) > 1 else outputs[0]


def derivative_of(call: Call, arguments: Any) -> tuple[Derivative, dict[str, Array]]:
    """For the backward pass of a call that was staged."""
    return derivative(_preferred(call, arguments), _reference(call), call, arguments)


def _reference(call: Call) -> Implementation:
    return next(each for each in implementations(call.op, call.framework) if each.name == "reference")


def _preferred(call: Call, arguments: Any) -> Implementation:
    candidates = implementations(call.op, call.framework)
    scope = _scope.get() if _open_scopes or not call.traced else _UNSCOPED
    if scope is _UNSCOPED and _open_scopes and (context := call.framework.callers_context()):
        scope = context.get(_scope, _UNSCOPED)
    if scope is _UNSCOPED:
        for candidate in candidates:
            if (candidate.declines(call, arguments) or candidate.held_back(call, arguments)) is None:
                return candidate
    return _choose(call, arguments, candidates, scope)


def _choose(call: Call, arguments: Any, candidates: tuple[Implementation, ...], scope: _Scope) -> Implementation:
    chosen: Implementation | None = None
    named, fallback = scope.choice
    refusal = named or "any", f"is not available on {call.framework.name}"
    outcomes = []
    for candidate in sorted(candidates, key=lambda each: each.name != named):
        if not (fallback or candidate.name == named):
            outcome = f"not tried: {named} is forced"
        elif (reason := candidate.declines(call, arguments)) is not None:
            outcome, refusal = f"declined: {reason}", (candidate.name, reason)
        elif candidate.name != named and (reason := candidate.held_back(call, arguments)) is not None:
            outcome = f"held back: {reason}"
        elif chosen is not None:
            outcome = f"not needed: {chosen.name} is preferred"
        else:
            outcome, chosen = "ran", candidate
        outcomes.append((candidate.name, outcome))

    facts = [call.framework.name, call.device, call.dtype]
    facts += ["with gradients"] * call.needs_grad + ["traced"] * call.traced
    for report in scope.reports:
        report.calls.append(Decision(call.op, ", ".join(facts), chosen.name if chosen else None, tuple(outcomes)))
    if chosen is None:
        raise DeclinedError(call.op, *refusal)
    return chosen
