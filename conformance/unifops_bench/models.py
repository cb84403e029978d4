"""A whole transformers model, with and without `unifops.patch`."""

import copy
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

import unifops
from unifops_bench.contenders import Contender, Run
from unifops_bench.workloads import Model, normal


def contenders(work: Model) -> Iterator[Contender]:
    transformers.logging.set_verbosity_error()  # it warns that its GPU kernels are missing
    stock = cache(partial(_random_model, work))
    yield Contender("unifops on torch", "torch", lambda: _forward(unifops.patch(_twin(stock())), work), ours=True)
    yield Contender("transformers", "torch", lambda: _forward(stock(), work))


@torch.no_grad()
def _random_model(work: Model) -> Any:
    sizes = {"num_hidden_layers": work.depth, "vocab_size": work.vocabulary, **work.sizes}
    config = transformers.Qwen3_5TextConfig(**sizes, tie_word_embeddings=True)
    with no_init_weights():  # drawing them all would take longer than the timing
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, work.dtype))
    model.tie_weights()
    for seed, parameter in enumerate(model.parameters()):
        if parameter.ndim > 1:
            parameter.copy_(torch.from_numpy(normal(seed, *parameter.shape)).mul_(config.initializer_range))
    return model.eval()


def _twin(model: Any) -> Any:
    """A copy on the same weights."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def _forward(model: Any, work: Model) -> Run:
    """The call that `generate` makes, which wants the last token's logits."""
    ids = torch.from_numpy(work.arrays["ids"])
    forward = torch.no_grad()(partial(model, logits_to_keep=1))
    past = forward(ids[:, : work.past]).cache if work.past else None

    def run() -> Any:
        logits = forward(ids[:, work.past :], cache=past).logits
        for layer in past.layers if past else ():
            if isinstance(layer, transformers.DynamicLayer):
                layer.crop(-work.time)  # so that every call sees as many keys
        return logits

    return run
