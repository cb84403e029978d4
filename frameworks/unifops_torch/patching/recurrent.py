"""Layers that carry a state: the short convolutions and the delta rule."""

import sys
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import unifops
from unifops_torch.host import transformed
from unifops_torch.patching.batch import Batch, padding_first
from unifops_torch.patching.layer import Layer

_DECODERS_KEYWORDS = {"cu_seq_lens_q", "seq_idx", "cache_params", "past_key_values"}
"""Other ways to give the packing and the cache, which only the decoder's hook and the stock layer read."""


class Recurrent(Layer):
    def forward(
        self,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        *,
        unifops_batch: Batch | None = None,
        **kwargs: Any,
    ) -> Any:
        batch = unifops_batch
        if batch is None and not transformed() and _DECODERS_KEYWORDS.isdisjoint(kwargs):  # it is called on its own
            batch = Batch(None if attention_mask is None else attention_mask.bool())
        if batch is None or not (batch.misread or hidden_states.is_cpu):  # other devices may have fused kernels
            given = {"cache": cache} if cache is not None else {}
            return self.stock.forward(self, hidden_states, attention_mask=attention_mask, **given, **kwargs)
        batch = batch.to(hidden_states.device)
        if batch.real is not None and torch.is_grad_enabled():  # NaN there would reach the weights' gradients
            hidden_states = hidden_states.where(batch.real[..., None], 0)
        return self.mix(hidden_states, cache, batch)

    def mix(self, x: Tensor, cache: Any, batch: Batch) -> Any:
        raise NotImplementedError

    def convolve(self, conv: Any, x: Tensor, cache: Any, batch: Batch, activation: str | None = None) -> Tensor:
        weight, bias = _filter(conv)
        width, time, real, places = weight.shape[1], x.shape[1], batch.real, None
        if batch.starts is not None:
            x, real, places = _spread(x, real, batch.starts, gap=width)
        history = None if cache is None else _history(cache, self.layer_idx, x, width)
        state = None if history is None else history[:, history.shape[1] - width + 1 :]
        fused = activation if activation == "silu" else None
        out: Tensor = unifops.causal_conv1d(x, weight, bias, state=state, activation=fused, mask=real)[0]
        if history is not None:
            _extend(cache.layers[self.layer_idx], history, x, real, width, time)
        if activation != fused:
            out = sys.modules[self.stock.__module__].ACT2FN[activation](out)
        return out if places is None else out[places]


class ShortConv(Recurrent):
    def mix(self, x: Tensor, cache: Any, batch: Batch) -> Any:
        in_gate, out_gate, x = self.in_proj(x).chunk(3, dim=-1)
        return self.out_proj(out_gate * self.convolve(self.conv, in_gate * x, cache, batch))


class DeltaNet(Recurrent):
    def mix(self, x: Tensor, cache: Any, batch: Batch) -> Any:
        mixed, gate, write, forget = self.project(x)
        log_decay = -self.A_log.float().exp() * functional.softplus(forget.float() + self.dt_bias)
        out = self.recur(mixed, write, log_decay, self.num_k_heads, self.head_k_dim, cache, batch)
        out = self.norm(out.reshape(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim))
        return self.out_proj(out.view(*x.shape[:2], self.value_dim))

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """q, k and v side by side, and the logits of the output gate, of beta and of the decay."""
        return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)

    def recur(
        self, mixed: Tensor, write: Tensor, log_decay: Tensor, key_heads: int, key_dim: int, cache: Any, batch: Batch
    ) -> Tensor:
        index, (rows, time, heads), real = self.layer_idx, write.shape, batch.real
        state = None if cache is None else cache.get_recurrent_state(index)  # before the conv marks the layer as used
        mixed = self.convolve(self.conv1d, mixed, cache, batch, self.activation)
        q, k = mixed[..., : 2 * key_heads * key_dim].view(rows, time, 2, key_heads, key_dim).unbind(2)
        v, beta = mixed[..., 2 * key_heads * key_dim :].view(rows, time, heads, -1), write.sigmoid()
        if batch.starts is not None:
            log_decay = log_decay.masked_fill(batch.starts[(..., *[None] * (log_decay.ndim - 2))], -torch.inf)

        def run(state: Tensor | None, *inputs: Any, donate: bool = False) -> tuple[Tensor, Tensor]:
            q, k, v, beta, log_decay, real = inputs
            options: dict[str, Any] = {"state": state, "mask": real, "donate": donate, "qk_l2norm": True}
            return unifops.gated_delta(q, k, v, beta=beta, log_decay=log_decay, **options)

        inputs = q, k, v, beta, log_decay, real
        if state is not None and torch.is_grad_enabled():
            state = state.clone()  # the cache is about to overwrite what the backward pass needs
        if cache is None or not cache.is_recording_past(index):
            out, last = run(state, *inputs, donate=not torch.is_grad_enabled())
            if cache is not None and last is not cache.get_recurrent_state(index):
                cache.update_recurrent_state(last, index)
            return out

        # To roll back, the cache wants the state before each of the last few tokens.
        outs, states = [], []
        for start, end in pairwise([0, *range(max(time - cache.get_recurrent_states_to_keep(index), 1), time + 1)]):
            out, state = run(state, *(None if each is None else each[:, start:end] for each in inputs))
            outs.append(out)
            states.append(state)
        cache.update_recurrent_state(states, index)
        return torch.cat(outs, dim=1)


class FusedDeltaNet(DeltaNet):
    """Its projections come interleaved by key head."""

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        *qkv, gate, write, forget = self.fix_query_key_value_ordering(self.in_proj_qkvz(x), self.in_proj_ba(x))
        return torch.cat([each.flatten(2) for each in qkv], dim=-1), gate, write, forget


class ChannelDeltaNet(DeltaNet):
    """Its decay is per key channel."""

    def mix(self, x: Tensor, cache: Any, batch: Batch) -> Any:
        mixed = torch.cat((self.q_proj(x), self.k_proj(x), self.v_proj(x)), dim=-1)
        out = self.recur(mixed, self.b_proj(x), self.forget_gate(x), self.num_heads, self.head_dim, cache, batch)
        return self.o_proj(self.o_norm(out, self.g_b_proj(self.g_a_proj(x)).view(out.shape)).flatten(2))


def _filter(conv: Any) -> tuple[Tensor, Tensor | None]:
    hook = vars(conv).get("_hf_hook")  # accelerate's, which fetches offloaded weights only when the module is called
    if hook is not None:
        hook.pre_forward(conv)
    weight, bias = conv.weight[:, 0], conv.bias
    if hook is not None:
        hook.post_forward(conv, ())
    return weight, bias


def _spread(x: Tensor, real: Tensor | None, starts: Tensor, gap: int) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    """`x` with zeros put between its packed sequences, the mask of that, and where each position of `x` went."""
    rows, time = (torch.arange(size, device=x.device) for size in starts.shape)
    columns = time + gap * starts.cumsum(1)
    places = rows[:, None], columns
    length = starts.shape[1] * (gap + 1) if torch.compiler.is_compiling() else int(columns.max()) + 1
    mask = torch.arange(length, device=x.device) <= columns[:, -1:]
    if real is not None:
        mask[places] = real
    return x.new_zeros(len(x), length, x.shape[2]).index_put_(places, x), mask, places


def _history(cache: Any, index: int, x: Tensor, width: int) -> Tensor:
    """At least `width` earlier inputs, `(batch, time, channels)`."""
    state: Tensor | None = cache.get_conv_state(index)
    if state is None:
        return x.new_zeros(len(x), width, x.shape[2])
    return state.mT if state.shape[2] >= width else functional.pad(state.mT, (0, 0, width - state.shape[2], 0))


def _extend(layer: Any, history: Tensor, x: Tensor, real: Tensor | None, width: int, time: int) -> None:
    """What the cache's `update_conv_state` does, but leaving out padding, and with channels last in memory."""
    kept = history.shape[1] + x.shape[1] if layer.record_past else width
    if real is None:
        history = torch.cat((history[:, history.shape[1] + x.shape[1] - kept :], x[:, -kept:]), dim=1)
    else:
        order = padding_first(functional.pad(real, (history.shape[1], 0), value=True))[:, -kept:]
        history = torch.cat((history, x), dim=1).take_along_dim(order[..., None], dim=1)
    if not layer.is_conv_states_initialized[0]:
        layer.lazy_initialization(conv_states=history.mT, conv_kernel_size=width)
    layer.conv_states[0], layer.has_previous_state[0] = history.mT, True
    layer.cumulative_length_linear.add_(time)
