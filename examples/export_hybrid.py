"""One hybrid block, exported once for any batch and length, and run in ONNX Runtime or in ExecuTorch.

python examples/export_hybrid.py onnx
python examples/export_hybrid.py executorch
"""

import argparse

import torch
from torch.export import Dim
from torch.nn import Linear, Parameter

import unifops

WIDTH, HEADS, DIM, TAPS, CAPACITY = 32, 2, 16, 4, 256


class Block(torch.nn.Module):
    """A conv, the delta rule, attention and an FP8 projection. States go in, and new ones come out."""

    def __init__(self):
        super().__init__()
        self.taps, self.gates = Parameter(torch.randn(WIDTH, TAPS) / 2), Linear(WIDTH, 2 * HEADS)
        self.rope = unifops.Rope(DIM)
        codes, scales = unifops.fp8_quantize(torch.randn(WIDTH, WIDTH) / 4, block=(16, 16))
        self.codes, self.scales = torch.nn.Buffer(codes), torch.nn.Buffer(scales)

    def forward(self, x, lengths, tail, state, keys, values, held):
        x, tail = unifops.causal_conv1d(x, self.taps, state=tail, activation="silu", lengths=lengths)
        beta, rate = self.gates(x).sigmoid().chunk(2, dim=-1)
        x = x.unflatten(-1, (HEADS, DIM))
        x, state = unifops.gated_delta(
            x, x, x, beta=beta, log_decay=-rate, state=state, qk_l2norm=True, lengths=lengths
        )
        cache = unifops.KVCache(keys, values, held)
        x, cache = unifops.rope_attention(x, x, x, self.rope, cache=cache, grow=False, lengths=lengths)
        return unifops.fp8_linear(x.flatten(2), self.codes, self.scales, block=(16, 16)), tail, state, *cache[:3]


def first_states(batch):
    cache = unifops.KVCache.empty(batch, HEADS, CAPACITY, DIM, like=torch.empty(0))
    return torch.zeros(batch, TAPS - 1, WIDTH), torch.zeros(batch, HEADS, DIM, DIM), *cache[:3]


def example():
    """Inputs to trace on, and their dynamic axes."""
    batch, time = Dim("batch", min=1, max=4), Dim("time", min=1, max=CAPACITY)
    inputs = torch.randn(2, 8, WIDTH), torch.tensor([8, 5]), *first_states(2)
    return inputs, ({0: batch, 1: time}, *[{0: batch}] * 6)


def in_onnx_runtime(model):
    import onnxruntime

    inputs, shapes = example()
    program = torch.onnx.export(model, inputs, dynamic_shapes=shapes, dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    names = [each.name for each in session.get_inputs()]

    def run(*tensors):
        feeds = {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}
        return [torch.from_numpy(each) for each in session.run(None, feeds)]

    return run


def in_executorch(model):
    from executorch.runtime import Runtime

    import unifops_torch

    inputs, shapes = example()
    lowered = unifops_torch.to_executorch(torch.export.export(model, inputs, dynamic_shapes=shapes))
    print(unifops_torch.delegation(lowered))
    program = Runtime.get().load_program(lowered.buffer)
    return lambda *tensors: program.load_method("forward").execute(tensors)


@torch.no_grad()
def compare(model, run, batch=3):
    """Feeds pieces of several lengths, each side carrying its own states."""
    ours = theirs = first_states(batch)
    for time in (65, 1, 130, 8, 1):
        x, lengths = torch.randn(batch, time, WIDTH), torch.tensor([time, time // 2, 1][:batch])
        (expected, *ours), (out, *theirs) = model(x, lengths, *ours), run(x, lengths, *theirs)
        torch.testing.assert_close((out, *theirs[:2]), (expected, *ours[:2]), rtol=1e-4, atol=1e-4)
        print(f"{time:>3} tokens: off by at most {(out - expected).abs().max():.1e}")


ROUTES = {"onnx": in_onnx_runtime, "executorch": in_executorch}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("route", choices=ROUTES)
    block = Block().eval()
    compare(block, ROUTES[parser.parse_args().route](block))
