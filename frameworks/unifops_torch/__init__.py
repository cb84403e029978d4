"""The torch plugin."""

from unifops_torch.framework import Torch

__all__ = ["Torch"]
