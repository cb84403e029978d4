"""Puts the ops into a loaded model. The model's framework does the work."""

from typing import TypeVar

from unifops.plugin import Framework
from unifops.registry import imported_frameworks

Model = TypeVar("Model")


def patch(model: Model) -> Model:
    """Speed up one transformers or mlx-lm model in place, and return it. Patching it again changes nothing.

    Raises:
        ValueError: It has no layer that can be patched, and is left as it was.
    """
    _framework_of("patch", model).patch(model)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, if it was done, and return the model."""
    _framework_of("unpatch", model).unpatch(model)
    return model


def _framework_of(function: str, model: object) -> Framework:
    for framework in imported_frameworks():
        if framework.owns_model(model):
            return framework
    raise TypeError(f"{function}: model must be a transformers or mlx-lm model, got {type(model).__name__}")
