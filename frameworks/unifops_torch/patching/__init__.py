"""`unifops.patch` for transformers' models.

Layers move to subclasses, and a hook on the decoder tells them how its batch is laid out. Nothing here imports
transformers.
"""

import inspect

from torch import nn

from unifops.grafts import full_name, matches, move, stock_class
from unifops_torch.patching.batch import announce_batch
from unifops_torch.patching.families import DECODERS, FAMILIES, MIXERS, TOKENWISE


def patch(model: nn.Module) -> None:
    mixers = matches(model.modules(), MIXERS)
    if not mixers:
        raise ValueError(f"patch: found nothing to patch in {type(model).__name__}. It takes {', '.join(FAMILIES)}")
    for stock in {cls.stock for _, cls in mixers}:
        if "cache" not in inspect.signature(stock.forward).parameters:
            raise ValueError(f"patch: needs transformers 5.27 or later, whose {stock.__name__} takes `cache`")
    unpatch(model)
    for module, cls in mixers + matches(model.modules(), TOKENWISE):
        move(module, cls)
    for module in model.modules():
        if not DECODERS.isdisjoint(map(full_name, type(module).__mro__)):
            module.register_forward_pre_hook(announce_batch, with_kwargs=True)


def unpatch(model: nn.Module) -> None:
    for module in model.modules():
        if (stock := stock_class(module)) is not type(module):
            move(module, stock)
        # Found by value, since a handle would not follow the model into a copy.
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is announce_batch]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
