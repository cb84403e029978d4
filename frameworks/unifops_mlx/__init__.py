"""The MLX plugin."""

from unifops_mlx.framework import MLX

__all__ = ["MLX"]
