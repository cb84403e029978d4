"""The JAX plugin."""

from unifops_jax.framework import JAX

__all__ = ["JAX"]
