"""Keeps a case going for an implementation that takes only some of its calls, such as a decode kernel."""

from copy import deepcopy
from typing import Any

from .subject import NOT_RUN, Subject
from .trial import Trial


class Understudy(Subject):
    """The reference answers every call, after the trial's own subject has been offered it and held to the oracle."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial.subject.framework, "reference")
        self._trial, self.taken, self.device = trial, 0, trial.subject.device
        self.fault: Exception | None = None

    def call(self, op: str, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if op == self._trial.op:
            try:
                self._trial(**deepcopy(arguments) if arguments.get("donate") else arguments)
                self.taken += 1
            except NOT_RUN:
                pass
            except Exception as error:
                self.fault = error
                raise
        return super().call(op, arguments)

    def require_refusal(self, op: str, what: str, arguments: dict[str, Any]) -> None:
        """Bad input tells nothing of what the subject computes."""
