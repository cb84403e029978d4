"""Softmax attention over the model's own cache."""

from typing import Any, ClassVar

import torch
from torch import Tensor

import unifops
from unifops_torch.patching.batch import Batch
from unifops_torch.patching.keys import Keys
from unifops_torch.patching.layer import Layer

Heads = tuple[Tensor, Tensor, Tensor, Tensor | None]
"""q, and all the keys and values, `(batch, time, heads, dim)`; then the logits of a gate on the output."""


class Attention(Layer):
    output: ClassVar = "o_proj"
    sink_logits: ClassVar[str | None] = None

    def forward(self, *args: Any, unifops_batch: Batch | None = None, **kwargs: Any) -> Any:
        x, mask, cache = kwargs.get("hidden_states"), kwargs.get("attention_mask"), kwargs.get("cache")
        method = self.config._attn_implementation
        if x is None or unifops_batch is None or method not in ("sdpa", "eager") or kwargs.get("is_causal") is False:
            return self.stock.forward(self, *args, **kwargs)
        batch, window, time = unifops_batch.to(x.device), vars(self).get("sliding_window"), x.shape[1]
        keys = None if batch.past is None else Keys(batch, cache, self.layer_idx, time, window)
        store = cache if cache is None or keys is None else keys

        rules: dict[str, Any] | None = None
        if keys is not None:
            rules = {"mask": batch.real, "key_mask": keys.real, "attn_mask": keys.same_sequence(), "window": window}
        elif isinstance(mask, Tensor) and mask.shape[1:3] == (1, time):
            rules = {"attn_mask": mask, "causal": False}
        if rules is not None and self.suits_kernel(x, mask, kwargs):
            q, k, v, gate = self.project(x, kwargs.get("position_embeddings"), store)
            sinks = self.sink_logits and getattr(self, self.sink_logits)
            out = unifops.attention(q, k.to(q.dtype), v.to(q.dtype), scale=self.scaling, sinks=sinks, **rules)
            return getattr(self, self.output)((out if gate is None else out * gate.sigmoid()).flatten(2)), None

        if keys is not None and (batch.starts is not None or (window and batch.ragged and x.is_cpu)):
            mask = keys.visible(x.device)
            if method == "eager":
                mask = x.new_zeros(()).where(mask, torch.finfo(x.dtype).min)
            kwargs |= {"attention_mask": mask, "cache": store}
        return self.stock.forward(self, *args, **kwargs)

    def suits_kernel(self, x: Tensor, mask: Tensor | None, kwargs: dict[str, Any]) -> bool:
        """Where our op would take its reference, torch's fused attention is faster. Nor do we return the weights."""
        drops = self.training and vars(self).get("attention_dropout")
        shows = kwargs.get("output_attentions", self.config.output_attentions)
        learns_mask = isinstance(mask, Tensor) and mask.requires_grad and torch.is_grad_enabled()
        return x.is_cpu and x.dtype != torch.float64 and not (drops or shows or learns_mask)

    def project(self, x: Tensor, angles: Any, cache: Any) -> Heads:
        raise NotImplementedError


class Rotary(Attention):
    norms: ClassVar[tuple[str, str] | None] = None
    """The modules that normalise q and k."""
    gated: ClassVar = False
    """Whether each head's query is followed by its gate."""
    columns_per_pair: ClassVar = 2
    """In the model's tables of cosines and sines."""

    def project(self, x: Tensor, angles: Any, cache: Any) -> Heads:
        k, v = (each(x).unflatten(2, (-1, self.head_dim)) for each in (self.k_proj, self.v_proj))
        q, gate = self.q_proj(x).unflatten(2, (-1, self.head_dim * (1 + self.gated))), None
        if self.gated:
            q, gate = q.chunk(2, dim=-1)
        if self.norms:
            q, k = (getattr(self, name)(each).to(v.dtype) for name, each in zip(self.norms, (q, k), strict=True))
        rope = unifops.RopeTable(*(table[..., : table.shape[-1] // self.columns_per_pair] for table in angles))
        q, k = unifops.apply_rope(q, rope), unifops.apply_rope(k, rope)
        if cache is not None:
            k, v = (each.transpose(1, 2) for each in cache.update(k.transpose(1, 2), v.transpose(1, 2), self.layer_idx))
        return q, k, v, gate


class Normed(Rotary):
    norms = "q_norm", "k_norm"


class Gated(Normed):
    gated = True


class Lfm2(Rotary):
    norms, output = ("q_layernorm", "k_layernorm"), "out_proj"


class WithSinks(Rotary):
    sink_logits, columns_per_pair = "sinks", 1


class Latent(Attention):
    """Its cache holds keys and values compressed, and nothing rotates."""

    def project(self, x: Tensor, angles: Any, cache: Any) -> Heads:
        q = self.q_proj(x) if self.q_lora_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        latent, shared = self.kv_a_proj_with_mqa(x)[:, None].split((self.kv_lora_rank, self.qk_rope_head_dim), dim=-1)
        latent = self.kv_a_layernorm(latent)
        if cache is not None:
            latent, shared = cache.update(latent, shared, self.layer_idx)
        k, v = self.expand_kv(latent, shared)
        return q.unflatten(2, (-1, self.qk_head_dim)), k.transpose(1, 2), v.transpose(1, 2), None
