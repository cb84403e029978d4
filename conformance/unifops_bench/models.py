"""A whole transformers model, with and without `unifops.patch`."""

import copy
import io
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

import unifops
import unifops_torch
from unifops.cli import main
from unifops_bench.contenders import Contender, Run
from unifops_bench.workloads import Model, normal


def contenders(work: Model) -> Iterator[Contender]:
    transformers.logging.set_verbosity_error()  # it warns that its GPU kernels are missing
    stock = cache(partial(_random_model, work))
    ours = cache(lambda: unifops.patch(_in_fp8(stock()) if work.fp8 else _twin(stock())))
    yield Contender("unifops on torch", "torch", lambda: _forward(ours(), work), ours=True)
    yield Contender("transformers", "torch", lambda: _forward(stock(), work))


@torch.no_grad()
def _random_model(work: Model) -> Any:
    sizes = {"num_hidden_layers": work.depth, "vocab_size": work.vocabulary, **work.sizes}
    sizes |= {"hidden_size": work.width, "intermediate_size": work.mlp_width}
    config = transformers.Qwen3_5TextConfig(**sizes, tie_word_embeddings=True)
    with no_init_weights():  # drawing them all would take longer than the timing
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, work.dtype))
    model.tie_weights()
    for seed, parameter in enumerate(model.parameters()):
        if parameter.ndim > 1:
            parameter.copy_(torch.from_numpy(normal(seed, *parameter.shape)).mul_(config.initializer_range))
        if parameter.ndim == 2 and work.fp8:  # so that both models have the same weights
            parameter.copy_(unifops.fp8_fake_quantize(parameter, block=(128, 128), pow2=True))
    return model.eval()


def _in_fp8(model: Any) -> Any:
    """By way of a checkpoint, as a user would get it. The weights stay mapped once the files are gone."""
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        model.save_pretrained(f"{folder}/wide")
        main(["convert", f"{folder}/wide", f"{folder}/fp8", "--to", "fp8", "--pow2"])
        return unifops_torch.from_pretrained(f"{folder}/fp8")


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
