"""The Paddle plugin."""

from unifops_paddle.framework import Paddle

__all__ = ["Paddle"]
