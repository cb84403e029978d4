"""`unifops.patch` for mlx-lm's models. On a GPU they have kernels of their own, and keep them."""

import sys
from typing import Any

import mlx.core as mx
from mlx import nn

import unifops
from unifops.grafts import Graft, full_name, matches, stock_class
from unifops.registry import load_framework

# MLX's own CPU matmul is slow, except where Apple's Accelerate takes float32.
_SLOW_PRODUCTS = [{mx.bfloat16}, {mx.float16}, *([] if sys.platform == "darwin" else [{mx.float32}])]


def _on_cpu() -> bool:
    return bool(mx.default_device().type == mx.cpu)


def _reaches_kernels(*arrays: mx.array) -> bool:
    device, _, traced = load_framework("mlx").describe(arrays)
    return device == "cpu" and not traced


class DeltaNet(Graft):
    def __call__(self, inputs: mx.array, mask: mx.array | None = None, cache: Any = None) -> Any:
        if not _on_cpu() or getattr(self, "sharding_group", None) is not None:
            return self.stock.__call__(self, inputs, mask, cache)
        (rows, time, _), (mixed, gate, write, forget) = inputs.shape, self.project(inputs)
        history, state = (None, None) if cache is None else (cache[0], cache[1])
        mask = None if mask is None else mx.broadcast_to(mask, (rows, time))
        taps = self.conv1d.weight[..., 0]
        mixed, history = unifops.causal_conv1d(mixed, taps, state=history, activation="silu", mask=mask)
        q, k, v = mx.split(mixed, [self.key_dim, 2 * self.key_dim], axis=-1)
        out, state = unifops.gated_delta(
            mx.unflatten(q, 2, (-1, self.head_k_dim)),
            mx.unflatten(k, 2, (-1, self.head_k_dim)),
            mx.unflatten(v, 2, (-1, self.head_v_dim)),
            beta=mx.sigmoid(write),
            log_decay=-mx.exp(self.A_log.astype(mx.float32)) * nn.softplus(forget + self.dt_bias),
            state=None if state is None else state.mT,  # mlx-lm's has values first
            qk_l2norm=True,
            mask=mask,
        )
        if cache is not None:
            cache[0], cache[1] = history, state.mT
            cache.advance(time)
        return self.out_proj(self.norm(out, gate.reshape(out.shape)).flatten(2))

    def project(self, x: mx.array) -> tuple[mx.array, mx.array, mx.array, mx.array]:
        """q, k and v side by side, and the logits of the output gate, of beta and of the decay."""
        return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)


class FusedDeltaNet(DeltaNet):
    def project(self, x: mx.array) -> tuple[mx.array, mx.array, mx.array, mx.array]:
        *qkv, gate, write, forget = self.fix_query_key_value_ordering(self.in_proj_qkvz(x), self.in_proj_ba(x))
        return mx.concatenate([each.flatten(2) for each in qkv], axis=-1), gate, write, forget


class GatedAttention(Graft):
    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> Any:
        per_head = isinstance(mask, mx.array) and mask.ndim > 2 and mask.shape[-3] > 1
        if per_head or hasattr(cache, "bits") or not _reaches_kernels(x):  # `bits` marks a quantized cache
            return self.stock.__call__(self, x, mask, cache)
        q, gate = mx.split(mx.unflatten(self.q_proj(x), 2, (self.num_attention_heads, -1)), 2, axis=-1)
        k, v = (mx.unflatten(each(x), 2, (self.num_key_value_heads, -1)) for each in (self.k_proj, self.v_proj))
        q, k, v = (each.swapaxes(1, 2) for each in (self.q_norm(q), self.k_norm(k), v))
        q, k = (self.rope(each, offset=0 if cache is None else cache.offset) for each in (q, k))
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        rules: dict[str, Any] = {"causal": isinstance(mask, str)}
        if isinstance(mask, mx.array):
            rules["attn_mask"] = mx.broadcast_to(mask, (len(x), 1, q.shape[2], k.shape[2]))
        out = unifops.attention(*(each.astype(q.dtype).swapaxes(1, 2) for each in (q, k, v)), scale=self.scale, **rules)
        return self.o_proj((out * mx.sigmoid(gate)).flatten(2))


class Linear(Graft):
    def __call__(self, x: mx.array) -> Any:
        operands = [getattr(self, name) for name in ("weight", "bias") if hasattr(self, name)]
        return unifops.linear(x, *operands) if _suits_kernel(x, *operands) else self.stock.__call__(self, x)


class TiedHead(Graft):
    def as_linear(self, x: mx.array) -> Any:
        return unifops.linear(x, self.weight) if _suits_kernel(x, self.weight) else self.stock.as_linear(self, x)


def _suits_kernel(*operands: mx.array) -> bool:
    return {each.dtype for each in operands} in _SLOW_PRODUCTS and _reaches_kernels(*operands)


_MIXERS: dict[str, type[Graft]] = {
    "mlx_lm.models.qwen3_5.GatedDeltaNet": DeltaNet,
    "mlx_lm.models.qwen3_next.Qwen3NextGatedDeltaNet": FusedDeltaNet,
    "mlx_lm.models.qwen3_next.Qwen3NextAttention": GatedAttention,
}
_PRODUCTS: dict[str, type[Graft]] = {full_name(nn.Linear): Linear, full_name(nn.Embedding): TiedHead}


def patch(model: nn.Module) -> None:
    mixers = matches(model.modules(), _MIXERS)
    if not mixers:
        raise ValueError(f"patch: found nothing to patch in {type(model).__module__}. It takes qwen3_5 and qwen3_next")
    for module, cls in mixers + matches(model.modules(), _PRODUCTS):
        module.__class__ = cls


def unpatch(model: nn.Module) -> None:
    for module in model.modules():
        module.__class__ = stock_class(module)
