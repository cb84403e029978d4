"""array-api-compat's torch namespace, but for the functions there that vmap or torch.compile cannot take."""

from types import SimpleNamespace

import array_api_compat.torch
import torch

_NATIVE = {"clip": torch.clamp, "moveaxis": torch.movedim, "unstack": lambda x, axis=0: x.unbind(axis)}

xp = SimpleNamespace(**vars(array_api_compat.torch) | _NATIVE)
