import copy
import io
import itertools
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.pytorch_utils import Conv1D

import precision_policy
import unifops
from unifops.policy import GEMMS, TENSORS, PolicyError
from unifops_torch import apply_policy, remove_policy
from unifops_torch.fp8_layers import FP8Linear

PAIRS = [(gemm, tensor) for gemm, tensors in GEMMS.items() for tensor in tensors]
EVERYTHING = {"enabled": True, "gemms": [*GEMMS], "tensors": TENSORS}


def policy(*types, **features):
    return {"trial": {"enabled": True, "layers": {"layer_types": types or "all"}, "transformer_engine": features}}


def fake(formats, *types):
    by_gemm = {gemm: [] for gemm in GEMMS}
    for (gemm, tensor), name in formats.items():
        by_gemm[gemm].append({"tensor": tensor, "quant_format": name})
    entries = [{"gemm": gemm, "tensors_struct": tensors} for gemm, tensors in by_gemm.items()]
    return policy(*types, FakeQuant={"enabled": True, "gemms_struct": entries})


MIXED = dict(zip(PAIRS, itertools.cycle(["FP8E4M3", "MXFP8E5M2", "FP8E5M2", "MXFP8E4M3"])))


def round_trip(matrix, name):
    """By torch's own casts."""
    if name is None:
        return matrix
    dtype = torch.float8_e4m3fn if name.endswith("E4M3") else torch.float8_e5m2

    def block(values, scale):
        return ((values.float() / scale).to(dtype).float() * scale).to(matrix.dtype)

    if not name.startswith("MX"):
        return block(matrix, matrix.float().abs().max() / torch.finfo(dtype).max)
    scales = (part.float().abs().amax(1, True) / torch.finfo(dtype).max for part in matrix.split(32, 1))
    return torch.cat([*map(block, matrix.split(32, 1), (scale.log2().ceil().exp2() for scale in scales))], 1)


def inputs():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(3, 5, 70, generator=generator), torch.randn(3, 5, 40, generator=generator)


def by_hand(formats, weight, bias, dtype=torch.float32):
    """The output and the gradients of the input, the weight and the bias, with products in `dtype`."""
    x, gradient = (each.flatten(0, 1) for each in inputs())
    values = {"activation": x, "weight": weight.detach(), "gradient": gradient.to(dtype)}
    each = {pair: round_trip(values[pair[1]], formats.get(pair)).to(dtype) for pair in PAIRS if pair[1] in values}
    products = {
        ("fprop", "output"): functional.linear(each["fprop", "activation"], each["fprop", "weight"], bias.to(dtype)),
        ("dgrad", "dgrad"): (each["dgrad", "gradient"] @ each["dgrad", "weight"]).float(),
        ("wgrad", "wgrad"): (each["wgrad", "gradient"].T @ each["wgrad", "activation"]).float(),
    }
    out, for_x, for_weight = (round_trip(value.detach(), formats.get(pair)) for pair, value in products.items())
    return out.view(3, 5, 40), for_x.view(3, 5, 70), for_weight, values["gradient"].sum(0).float()


def step(layer, call=None):
    x, gradient = inputs()
    layer.zero_grad()
    out = (layer if call is None else call)(x.requires_grad_())
    out.mul_(1).backward(gradient.to(out.dtype))  # as an activation may change it in place
    return out, x.grad, layer.weight.grad, layer.bias.grad


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return nn.Linear(70, 40)


@pytest.mark.parametrize("name", ["FP8E4M3", "FP8E5M2", "MXFP8E4M3", "MXFP8E5M2"])
def test_each_tensor_of_each_gemm_is_rounded_alone(layer, name):
    for pair in PAIRS:
        apply_policy(layer, fake({pair: name}))
        torch.testing.assert_close(step(layer), by_hand({pair: name}, layer.weight, layer.bias))


@pytest.mark.parametrize(
    ("features", "rounded"),
    [
        ({}, [*GEMMS]),
        ({"DisableFP8GEMM": {"enabled": True, "gemms": ["dgrad"]}}, ["fprop", "wgrad"]),
        ({"DisableFP8Layer": {"enabled": True}}, []),
        ({"DisableFP8Layer": {"enabled": False}}, [*GEMMS]),
    ],
)
def test_per_tensor_scaling_is_real_fp8_which_can_be_disabled(layer, features, rounded):
    apply_policy(layer, policy(PerTensorScaling=EVERYTHING, **features))
    formats = {pair: "FP8E5M2" if "grad" in pair[1] else "FP8E4M3" for pair in PAIRS if pair[0] in rounded}
    torch.testing.assert_close(step(layer), by_hand(formats, layer.weight, layer.bias))


def test_fake_quant_outlasts_disabling(layer):
    apply_policy(layer, policy(FakeQuant=EVERYTHING | {"quant_format": "FP8E4M3"}, DisableFP8Layer={"enabled": True}))
    torch.testing.assert_close(step(layer), by_hand(dict.fromkeys(PAIRS, "FP8E4M3"), layer.weight, layer.bias))


def saved_and_loaded(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_autocast_checkpointing_copies_and_compilation(layer):
    stock, names = by_hand({}, layer.weight, layer.bias), [*layer.state_dict()]
    expected = by_hand(MIXED, layer.weight, layer.bias)
    applied = apply_policy(layer, fake(MIXED))
    assert [*layer.state_dict()] == names
    for reentrant in (True, False):
        call = lambda x, reentrant=reentrant: checkpoint(layer, x, use_reentrant=reentrant).clone()  # noqa: E731
        torch.testing.assert_close(step(layer, call), expected)
    torch.testing.assert_close(step(layer, torch.compile(layer, fullgraph=True, backend="aot_eager")), expected)
    narrow = by_hand(MIXED, layer.weight, layer.bias, torch.bfloat16)
    torch.testing.assert_close(step(layer, torch.autocast("cpu")(layer.forward)), narrow)

    copies = copy.deepcopy(layer), saved_and_loaded(layer)
    applied.remove()
    torch.testing.assert_close(step(layer), stock)
    for each in copies:
        torch.testing.assert_close(step(each), expected)
        remove_policy(each)
        assert type(each) is nn.Linear
        assert not any("unifops" in name for name in vars(each))
        assert not each._forward_pre_hooks


def test_shapes_and_second_derivatives(layer):
    apply_policy(layer, fake(MIXED))
    for shape in [(), (0,), (2, 0), (1, 2, 3)]:
        out = layer(torch.ones(*shape, 70))
        out.sum().backward()
        assert out.shape == (*shape, 40)
    x = inputs()[0].requires_grad_()
    (slope,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), layer.weight)[0].eq(15).all()


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(70, 40)
        self.adapter = nn.Parameter(torch.zeros(40, 70))

    def forward(self, x):
        return super().forward(x) + functional.linear(x, self.adapter)


class Masked(nn.Linear):
    def forward(self, x):
        return functional.linear(x, weight=self.weight * 1, bias=self.bias)


class ByOperator(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class ByEinsum(nn.Linear):
    def forward(self, x):
        return torch.einsum("...i,oi->...o", x, self.weight)


def test_subclasses_keep_their_own_maths():
    torch.manual_seed(0)
    formats = {pair: name for pair, name in MIXED.items() if pair[1] != "output"}
    for layer in (Adapted(), Masked(70, 40), ByOperator(70, 40)):
        apply_policy(layer, fake(formats))
        expected = by_hand(formats, layer.weight, layer.bias)
        torch.testing.assert_close(step(layer), expected)
    torch.testing.assert_close(step(layer, torch.compile(layer, fullgraph=True, backend="aot_eager")), expected)
    apply_policy(layer := ByEinsum(70, 40), fake(formats))
    with pytest.raises(PolicyError, match=r"section 'trial': ByEinsum\.forward multiplies"):
        step(layer)


def test_conv1d_is_rounded_as_the_linear_layer_that_it_is():
    torch.manual_seed(0)
    apply_policy(layer := Conv1D(40, 70), fake(MIXED))
    out, for_x, for_weight, for_bias = step(layer)
    torch.testing.assert_close((out, for_x, for_weight.T, for_bias), by_hand(MIXED, layer.weight.T, layer.bias))


@pytest.mark.parametrize(
    ("chosen", "formats", "stays_fp8"),
    [
        (fake(MIXED), MIXED, False),
        (fake({("fprop", "activation"): "FP8E5M2"}), {("fprop", "activation"): "FP8E5M2"}, True),
        (policy(DisableFP8Layer={"enabled": True}), {}, False),
        (policy(DisableFP8GEMM={"enabled": True, "gemms": ["dgrad"]}), {}, True),
    ],
)
def test_a_layer_with_fp8_weights(layer, chosen, formats, stays_fp8):
    codes, scales = unifops.fp8_quantize(layer.weight.detach(), block=(16, 32))
    apply_policy(layer := FP8Linear(codes, scales, (16, 32), layer.bias), chosen)
    with unifops.explain() as report:
        out, for_x, _, for_bias = step(layer)
    expected = by_hand(formats, unifops.fp8_dequantize(codes, scales, block=(16, 32)), layer.bias)
    torch.testing.assert_close((out, for_x, for_bias), (*expected[:2], expected[3]))
    assert any(call.op == "fp8_linear" for call in report.calls) == stays_fp8


@torch.no_grad()
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("unpatch_first", [True, False])
def test_a_policy_and_a_patch_come_and_go_in_any_order(patch_first, unpatch_first):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model, tokens = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1)), torch.arange(8)[None]
    chosen = fake({("fprop", "weight"): "FP8E5M2"}, "_proj")
    stock, patched = model(tokens).logits, type(unifops.patch(copy.deepcopy(model)).lm_head)
    with apply_policy(model, chosen):
        ruled = model(tokens).logits
    assert not torch.allclose(ruled, stock, atol=1e-4)

    for change in [unifops.patch, lambda model: apply_policy(model, chosen)][:: 1 if patch_first else -1]:
        change(model)
    for each in (model, saved_and_loaded(model)):
        torch.testing.assert_close(each(tokens).logits, ruled)
    first, second = (unifops.unpatch, remove_policy)[:: 1 if unpatch_first else -1]
    first(model)
    torch.testing.assert_close(model(tokens).logits, ruled if unpatch_first else stock)
    assert unpatch_first or type(model.model.layers[0].mlp.up_proj) is patched
    second(model)
    assert type(model.model.layers[0].mlp.up_proj) is nn.Linear


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_fused_encoder_does_not_bypass_the_policy():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 4, 16), torch.arange(4) >= torch.tensor([[4], [2]])
    applied = apply_policy(model, fake({("fprop", "weight"): "FP8E5M2"}))
    unfused = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model(x, src_key_padding_mask=padding)[~padding], unfused[~padding])
    assert "layers.0.self_attn.out_proj stays wide" in str(applied)


def test_the_report_has_each_choice_and_its_error(layer):
    model = nn.Sequential(OrderedDict(fc1=layer, fc2=nn.Linear(40, 4)))
    formats = {("fprop", "weight"): "FP8E4M3", ("wgrad", "gradient"): "MXFP8E5M2"}
    applied = apply_policy(torch.compile(model), fake(formats, "fc1"))
    exact = layer.weight.detach(), inputs()[1].flatten(0, 1)
    errors = [
        float((round_trip(x, name) - x).norm() / x.norm()) for x, name in zip(exact, formats.values(), strict=True)
    ]
    assert [choice.error for choice in applied.choices()] == [pytest.approx(errors[0]), None]
    step(layer)
    assert [line.split() for line in str(applied).splitlines()[1:]] == [
        ["trial", "fc1", *pair, "FakeQuant", name, f"{error:.2e}"]
        for (pair, name), error in zip(formats.items(), errors, strict=True)
    ]
    later = apply_policy(model, fake(formats))
    applied.remove()  # it was replaced, so it has nothing to remove
    assert (len(applied.choices()), len(later.choices())) == (0, 4)


def test_a_policy_that_does_not_fit_changes_nothing(layer):
    wrapped = nn.Linear(1, 1)
    wrapped.forward = lambda x: x
    model = nn.ModuleDict({"fc": layer, "again": layer, "lazy": nn.LazyLinear(1), "wrapped": wrapped, "act": nn.ReLU()})
    apply_policy(model, fake(MIXED, "fc"))
    for other, cause in {
        "act": "section 'other': matches no layer",
        "again": "section 'trial': selects the layer 'fc', and so does section 'other'",
        "lazy": "section 'other': the layer 'lazy' is lazy",
        "wrapped": "section 'other': the layer 'wrapped' has a `forward` set",
    }.items():
        with pytest.raises(PolicyError, match=cause):
            apply_policy(model, fake({}, "fc") | {"other": fake({}, other)["trial"]})
        torch.testing.assert_close(step(layer), by_hand(MIXED, layer.weight, layer.bias))


def test_the_example(capsys):
    precision_policy.main()
    _, *rows, losses = capsys.readouterr().out.splitlines()
    errors = [float(row.split()[-1]) for row in rows if "DisableFP8GEMM" not in row]
    assert (len(rows), len(errors)) == (23, 19)
    assert all(0.02 < error < 0.06 for error in errors)
    assert losses.split()[1] != losses.split()[-3]
