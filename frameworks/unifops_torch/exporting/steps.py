"""Calls that are written down now and made later.

torch wants the body of a loop or a branch as a function of everything that it uses, which is known only once the body
is complete. Waiting also drops what no result needs, and makes equal calls once: torch takes milliseconds over each.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple


class Step:
    """The result of `function(*arguments)`, or without a function a parameter. `depth` counts the bodies around it."""

    def __init__(self, depth: int, function: Callable[..., Any] | None = None, arguments: tuple[Any, ...] = ()) -> None:
        self.depth, self.function, self.arguments = depth, function, arguments


def _steps_in(tree: Any) -> Iterator[Step]:
    if isinstance(tree, Step):
        yield tree
    elif type(tree) is tuple:
        for part in tree:
            yield from _steps_in(part)


def _filled(tree: Any, known: dict[Step, Any]) -> Any:
    if isinstance(tree, Step):
        return known[tree]
    return tuple(_filled(part, known) for part in tree) if type(tree) is tuple else tree


class Body(NamedTuple):
    """`captured` holds the steps from outside that it uses."""

    parameters: tuple[Step, ...]
    captured: tuple[Step, ...]
    steps: tuple[Step, ...]
    results: tuple[Step, ...]

    def run(self, known: dict[Step, Any]) -> tuple[Any, ...]:
        """Makes the steps that are not yet `known`, and adds them."""
        for step in self.steps:
            if step.function and step not in known:
                known[step] = step.function(*_filled(step.arguments, known))
        return tuple(known[each] for each in self.results)


class Recorder:
    def __init__(self) -> None:
        self._bodies: list[dict[Hashable, Step]] = [{}]

    def add(self, function: Callable[..., Any], *arguments: Any, outermost: bool = False) -> Step:
        """Arguments are steps, constants, and tuples of them. An `outermost` step is made outside every body."""
        key = function, arguments
        for steps in self._bodies:
            if key in steps:
                return steps[key]
        depth = 0 if outermost else len(self._bodies) - 1
        return self._bodies[depth].setdefault(key, Step(depth, function, arguments))

    def body(self, build: Callable[..., Sequence[Step]], parameters: int = 0) -> Body:
        """What `build(*parameters)` adds."""
        depth = len(self._bodies)
        self._bodies.append({})
        given = [Step(depth) for _ in range(parameters)]
        results = build(*given)
        body = self.leading_to(results, given)
        self._bodies.pop()
        return body

    def leading_to(self, results: Sequence[Step], parameters: Sequence[Step] = ()) -> Body:
        """The steps of the innermost open body that `results` need."""
        needed, kept = dict.fromkeys(results), []
        for step in reversed(self._bodies[-1].values()):
            if step in needed:
                needed.update(dict.fromkeys(_steps_in(step.arguments)))
                kept.append(step)
        captured = [each for each in needed if each.depth < len(self._bodies) - 1]
        return Body(tuple(parameters), tuple(captured), tuple(kept[::-1]), tuple(results))
