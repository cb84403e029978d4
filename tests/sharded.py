"""Checks of the ops on DTensors, against the same calls in one process. test_distributed.py runs this program."""

import copy
import datetime
import itertools
import math
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import unifops
from unifops import KVCache, Rope, RopeTable
from unifops.policy import GEMMS, TENSORS
from unifops_torch import apply_policy

CHECKS = {2: [], 4: []}


def on(*shapes):
    """Run a check on meshes of these shapes."""

    def register(check):
        for shape in shapes:
            CHECKS[math.prod(shape)].append((check, shape))
        return check

    return register


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


def spread(mesh, tensor, dims):
    """`dims` has, for each dimension of the mesh, the axis that it cuts or None."""
    dims = dims if isinstance(dims, tuple) else (dims,) * mesh.ndim
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    return (tensor.float() if tensor.dtype == torch.float8_e4m3fn else tensor).full_tensor()  # gloo has no float8


def differentiable(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype.itemsize > 1


def with_filled_slots(result):
    """A cache's other slots hold anything."""
    cache = result if isinstance(result, KVCache) else result[-1] if isinstance(result, tuple) else None
    if not isinstance(cache, KVCache):
        return result
    filled = (torch.arange(cache.keys.shape[2]) < cache.lengths[:, None])[:, None, :, None]
    most = int(cache.lengths.max())
    cache = cache._replace(
        keys=cache.keys.where(filled, 0)[:, :, :most], values=cache.values.where(filled, 0)[:, :, :most]
    )
    return cache if isinstance(result, KVCache) else (result[0], cache)


def agrees(mesh, op, arguments, dims, *, silent=False, frozen=(), used=None, **tolerances):
    """Compare results and gradients. An argument that is not in `dims` stays plain.

    With `silent`, the call and its backward pass must not communicate. `used` is how many results the loss depends on.
    """

    def run(dims):
        leaves = {}

        def leaf(path, value):
            if isinstance(value, KVCache | RopeTable):
                return type(value)(*(leaf(f"{path}.{name}", each) for name, each in value._asdict().items()))
            if isinstance(value, torch.Tensor):
                value = spread(mesh, value, dims[path]) if path in dims else value.clone()
            if differentiable(value) and path not in frozen:
                leaves[path] = value.requires_grad_()
            return value

        return partial(op, **{name: leaf(name, value) for name, value in arguments.items()}), leaves

    def outcome(result, leaves):
        results = [each for each in pytree.tree_leaves(with_filled_slots(result)) if each is not None]
        terms = [each for each in results[:used] if each.requires_grad]
        if terms:
            sum((each * torch.arange(each.numel()).sin().view(each.shape)).sum() for each in terms).backward()
        gradients = {path: torch.zeros(each.shape) if each.grad is None else each.grad for path, each in leaves.items()}
        return [each.double() for each in results], {path: whole(each).double() for path, each in gradients.items()}

    call, leaves = run({})
    expected = outcome(call(), leaves)
    call, leaves = run(dims)
    result = call()
    torch.testing.assert_close(outcome(pytree.tree_map(whole, result), leaves), expected, **tolerances)

    if silent:
        call, leaves = run(dims)
        with CommDebugMode() as messages:
            outs = [each for each in pytree.tree_leaves(call())[:used] if differentiable(each) and each.requires_grad]
            if outs:
                torch.autograd.backward([each.to_local().sum() for each in outs])
        assert not messages.get_total_counts(), (dims, messages.get_comm_counts())
    return result, leaves


def paddings(batch, time):
    """Left padding and holes, a piece that is all padding, and a row that is."""
    mask = torch.rand(batch, time) < 0.7
    mask[0, : time // 2 + 1], mask[-1] = False, False
    return {}, {"lengths": [time, 1, 0][:batch]}, {"mask": mask}


def poisoned(arguments, names):
    if "mask" not in arguments:
        return arguments
    pads = {
        name: ~arguments["mask"].view(*arguments["mask"].shape, *[1] * (arguments[name].ndim - 2)) for name in names
    }
    return arguments | {name: arguments[name].masked_fill(pad, math.nan) for name, pad in pads.items()}


def conv(batch=3, time=7, channels=5, width=4, rows=None, **more):
    state = random(batch if rows is None else rows, (width - 1) * more.get("dilation", 1), channels)
    arrays = {"x": random(batch, time, channels), "weight": random(channels, width), "bias": random(channels)}
    return poisoned(arrays | {"state": state, "activation": "silu"} | more, ["x"])


def delta(batch=3, time=7, key_heads=3, heads=3, per_channel=False, rows=None, **more):
    arrays = {
        "q": random(batch, time, key_heads, 4),
        "k": random(batch, time, key_heads, 4),
        "v": random(batch, time, heads, 5),
        "beta": random(batch, time, heads).sigmoid(),
        "log_decay": -random(batch, time, heads, *[4] * per_channel).abs() / 8,
    }
    state = random(batch if rows is None else rows, heads, 4, 5)
    return poisoned(arrays | {"state": state, "qk_l2norm": True} | more, arrays)


def heads(batch=3, time=5, keys=5, key_heads=2, count=4, **more):
    arrays = {"q": random(batch, time, count, 4), "k": random(batch, keys, key_heads, 4), "sinks": random(count)}
    return arrays | {"v": random(batch, keys, key_heads, 6)} | more


def cache(batch=3, key_heads=2):
    lengths = torch.tensor([6, 2, 1][:batch])
    return KVCache(random(batch, key_heads, 6, 4), random(batch, key_heads, 6, 6), lengths, lengths + 3)


def each(names, dims):
    return dict.fromkeys(names.split(), dims)


TOKENS = "q k v beta log_decay"


@on((2,), (4,))
def batch_needs_no_messages(mesh):
    for padding in paddings(3, 7):
        dims = {"x": 0, "weight": None, "bias": None, "state": 0, "mask": 0}
        (out, state), leaves = agrees(mesh, unifops.causal_conv1d, conv(**padding), dims, silent=True)
        assert out.placements == state.placements == (Shard(0),)
        assert leaves["weight"].grad.placements == (Partial(),)
        agrees(mesh, unifops.gated_delta, delta(**padding), each(TOKENS, 0) | {"state": None}, silent=True)
    masks = {"mask": paddings(3, 5)[2]["mask"], "key_mask": np.ones((3, 8), bool), "attn_mask": random(1, 1, 5, 8)}
    dims = each("q k v", 0) | each("sinks attn_mask", None)
    agrees(mesh, unifops.attention, heads(keys=8, **masks), dims, silent=True)
    for positions in (None, range(3, 8), [[4, 3, 2, 1, 0]], torch.arange(15).view(3, 5)):
        agrees(mesh, unifops.apply_rope, {"x": random(3, 5, 2, 4), "rope": Rope(4), "positions": positions}, {"x": 0})
    table = RopeTable(random(3, 5, 2), random(3, 5, 2))
    agrees(mesh, unifops.apply_rope, {"x": random(3, 5, 2, 4), "rope": table}, each("rope.cos rope.sin", 0))
    norm = {"x": random(3, 5, 4), "weight": random(4), "gate": random(3, 5, 4)}
    agrees(mesh, unifops.rms_norm, norm, each("x gate", 1) | {"weight": None}, silent=True)


@on((2,))
def heads_and_channels_need_no_messages(mesh):
    for padding in (*paddings(3, 7), {"batch": 1, "rows": 3, "cu_seqlens": [0, 2, 2, 6]}):
        agrees(mesh, unifops.causal_conv1d, conv(**padding), each("x state", 2) | each("weight bias", 0), silent=True)
        agrees(mesh, unifops.gated_delta, delta(**padding), each(TOKENS, 2) | {"state": 1}, silent=True)
    agrees(mesh, unifops.causal_conv1d, conv(), each("x state bias", None) | {"weight": 0}, silent=True)
    grouped = delta(key_heads=2, heads=6, per_channel=True)
    agrees(mesh, unifops.gated_delta, grouped, each(TOKENS, 2) | {"state": 1}, silent=True)
    agrees(mesh, unifops.gated_delta, grouped, each(TOKENS, None) | each("v state", 3), silent=True)
    agrees(mesh, unifops.attention, heads(), each("q k v", 2) | {"sinks": 0}, silent=True)
    agrees(mesh, unifops.apply_rope, {"x": random(3, 5, 3, 4), "rope": Rope(4)}, {"x": 2}, silent=True)
    arguments, dims = heads(rope=Rope(4), cache=cache()), each("q k v", 2) | each("cache.keys cache.values", 1)
    agrees(mesh, unifops.rope_attention, arguments, dims | {"sinks": 0}, silent=True)
    shared = heads(key_heads=1, count=3, rope=Rope(4))  # every process needs the one key head
    agrees(mesh, unifops.rope_attention, shared, {"q": 2} | each("k v sinks", None), silent=True)


@on((2,))
def plain_arguments_get_whole_gradients(mesh):
    with pytest.raises(AssertionError, match="all_reduce"):  # once the results and the gradients have agreed
        agrees(mesh, unifops.causal_conv1d, conv(), {"x": 0}, silent=True)
    agrees(mesh, unifops.causal_conv1d, conv(), {"x": 2}, frozen=("weight", "bias", "state"), silent=True)


@on((2,), (4,))
def a_cache_sharded_by_batch_keeps_one_capacity(mesh):
    inputs, parts = each("q k v", 0) | {"sinks": None}, each("cache.keys cache.values", 0)
    for past, hidden in itertools.product((None, cache()), ({}, {"lengths": 0}, {"cache.lengths": 0})):
        arguments = heads(rope=Rope(4), cache=past, lengths=torch.tensor([4, 1, 0]))
        (_, after), _ = agrees(mesh, unifops.rope_attention, arguments, inputs | parts | hidden, silent=True)
        assert after.keys.to_local().shape[2] == after.keys.shape[2]
    agrees(mesh, lambda self: self.keep_last(2), {"self": cache()}, each("self.keys self.values", 0), silent=True)

    for start in (None, KVCache.empty(3, 2, 16, 4, 6, like=spread(mesh, random(3), 0))):
        ours, theirs, capacities = start, None, set()
        for _ in range(12):
            q, k, v = (heads(time=1, keys=1)[name] for name in "qkv")
            step = partial(unifops.rope_attention, rope=Rope(4), lengths=[1, 1, 0], donate=True)
            expected, theirs = step(q, k, v, cache=theirs)
            out, ours = step(*(spread(mesh, each, 0) for each in (q, k, v)), cache=ours)
            torch.testing.assert_close(out.full_tensor(), expected)
            capacities.add(ours.keys.shape[2])
        assert capacities == ({1, 2, 4, 8, 16} if start is None else {16})


@on((2,))
def fp8_and_linear(mesh):
    exact, x = {"rtol": 0, "atol": 0}, torch.randn(12, 40)
    for block, dim, silent in [
        ((1, 4), 0, True),
        ((1, 4), 1, True),
        ((3, None), 0, True),
        ((4, 16), 0, False),  # a block lies in both shards
        ((None, None), 1, False),
    ]:
        for op in (unifops.fp8_quantize, unifops.fp8_fake_quantize):
            agrees(mesh, op, {"x": x, "block": block}, {"x": dim}, silent=silent, **exact)
        codes, scales = unifops.fp8_quantize(x, block=block, pow2=True)
        for form in (scales, unifops.pack_ue8m0(scales), *([scales[0, 0]] if scales.numel() == 1 else [])):
            weight = {"codes": codes, "scales": form, "block": block}
            quiet = {"silent": block != (4, 16) and (dim == 0 or form.is_floating_point()), "frozen": ["scales"]}
            agrees(mesh, unifops.fp8_dequantize, weight, {"codes": dim}, **quiet, **exact)
            layer = weight | {"x": random(3, 2, 40), "bias": random(12)}
            agrees(mesh, unifops.fp8_linear, layer, {"codes": dim} | each("x bias", None), **quiet)
    agrees(mesh, unifops.fp8_quantize, {"x": x.view(3, 4, 40), "block": (None, None)}, {"x": 0}, silent=True, **exact)
    agrees(mesh, unifops.pack_ue8m0, {"scales": torch.arange(15).view(3, 5).exp2()}, {"scales": 0}, silent=True)
    agrees(mesh, unifops.unpack_ue8m0, {"packed": torch.arange(99, 105).int().view(3, 2), "count": 5}, {"packed": 1})
    layer = {"x": random(3, 5), "weight": random(7, 5), "bias": random(7)}
    out, _ = agrees(mesh, unifops.linear, layer, each("x weight", 1) | {"bias": None}, silent=True)
    assert out.placements == (Partial(),)
    agrees(mesh, unifops.linear, layer, each("x weight", 1))


@on((2,))
def other_placements_are_redistributed(mesh):
    (out, _), _ = agrees(mesh, unifops.rope_attention, heads(rope=Rope(4), lengths=[5, 2, 0]), each("q k v", 1))
    assert out.placements == (Shard(1),)
    agrees(mesh, unifops.apply_rope, {"x": random(3, 5, 1, 4), "rope": Rope(4)}, {"x": 1})
    agrees(mesh, unifops.attention, heads(key_heads=3, count=6), each("q k v", 2))  # a group lies in both shards
    agrees(mesh, unifops.gated_delta, delta(key_heads=1, heads=1), each(TOKENS, 2))  # one shard has no head
    agrees(mesh, unifops.gated_delta, delta(), {"q": 3, "k": 1, "v": 0, "state": 2})
    agrees(mesh, unifops.causal_conv1d, conv(), {"x": 0, "weight": 0, "state": 1})
    agrees(mesh, unifops.causal_conv1d, conv(batch=1, rows=2, cu_seqlens=[0, 3, 7]), {"x": 0, "state": 0})
    agrees(mesh, unifops.rms_norm, {"x": random(3, 5), "weight": random(5)}, {"x": 1, "weight": 0})
    x, weight = random(3, 5), random(5)
    terms = DTensor.from_local(x / 2, mesh, [Partial()])
    torch.testing.assert_close(unifops.rms_norm(terms, weight).full_tensor(), unifops.rms_norm(x, weight))


@on((2,))
def bad_input_is_refused_in_every_process(mesh):
    for dim in range(3):
        x = spread(mesh, random(4, 6, 4), dim)
        with pytest.raises(ValueError, match=r"weight must be \(channels=4, width\), got \(6, 3\)"):
            unifops.causal_conv1d(x, random(6, 3))
        with pytest.raises(ValueError, match=r"lengths must be \(batch=4\), got \(5,\)"):
            unifops.causal_conv1d(x, random(4, 3), lengths=[1] * 5)
    with pytest.raises(ValueError, match="lengths must be from 0 to time=6, got 7"):
        unifops.causal_conv1d(spread(mesh, random(1, 6, 4), 1), random(4, 3), lengths=[7])
    with pytest.raises(ValueError, match="weight must be on the mesh of x"):
        unifops.causal_conv1d(x, spread(init_device_mesh("cpu", (2, 1)), random(4, 3), None))
    lopsided = random(1, 2 + 2 * mesh.get_rank(), 4)
    lopsided = DTensor.from_local(lopsided, mesh, [Shard(1)], shape=torch.Size((1, 6, 4)), stride=(24, 4, 1))
    with pytest.raises(ValueError, match=r"the shard of x must be \(1, 3, 4\)"):
        unifops.causal_conv1d(lopsided, random(4, 3))


@on((2,), (4,))
def conv_along_time(mesh):
    for time in (9, 3, 1):  # down to pieces that are shorter than the history, and empty ones
        packed = {"batch": 1, "rows": 4, "cu_seqlens": [0, 1, 1, max(time - 1, 1), max(time - 1, 1)]}
        for padding in (*paddings(3, time), packed):
            (out, state), _ = agrees(mesh, unifops.causal_conv1d, conv(time=time, **padding), {"x": 1, "mask": 1})
    assert (out.placements, state.placements) == ((Shard(1),), (Replicate(),))
    for more in ({"dilation": 3}, {"width": 1}, {"time": 0}, {"state": None}, {"donate": True}):
        agrees(mesh, unifops.causal_conv1d, conv(**more), {"x": 1, "weight": None}, used=1)


@on((2,), (4,))
def delta_along_time(mesh):
    for time in (9, 1):
        packed = {"batch": 1, "rows": 4, "cu_seqlens": torch.tensor([0, 1, 1, max(time - 1, 1), max(time - 1, 1)])}
        for padding, per_channel in zip((*paddings(3, time), packed), itertools.cycle((False, True))):
            arguments = delta(time=time, key_heads=1, heads=2, per_channel=per_channel, **padding)
            agrees(mesh, unifops.gated_delta, arguments, each(TOKENS, 1))
    resets = delta()["log_decay"].index_fill(1, torch.tensor([4]), -math.inf)
    for more in (
        {"state": None},
        {"time": 1},
        {"log_decay": None, "beta": torch.zeros(3, 7, 3, dtype=torch.float64)},
        {"log_decay": resets},
        {"log_decay": None, "decay": random(3, 7, 3).round() / 2},
    ):
        agrees(mesh, unifops.gated_delta, delta(**more), each(TOKENS, 1), used=1)

    arguments = delta(lengths=[7, 0, 0])
    given = arguments["state"]
    given[1:, :, 0, :3] = torch.tensor([-0.0, math.inf, math.nan])
    _, state = unifops.gated_delta(**arguments | {"q": spread(mesh, arguments["q"], 1)})
    assert torch.equal(state.to_local()[1:].view(torch.int64), given[1:].view(torch.int64))


class Traffic(TorchDispatchMode):
    """Lists the elements that this process gives to each collective."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in func.namespace and not func.__name__.startswith(("wait", "_wrap")):
            self.sent.append(args[0].numel())
        return func(*args, **kwargs or {})


@on((2,))
def only_summaries_are_exchanged(mesh):
    for op, arguments, names, summary in (
        (unifops.causal_conv1d, conv(time=100), "x", 3 * 3 * (5 + 1)),
        (unifops.gated_delta, delta(time=100), TOKENS, 3 * 3 * 4 * (5 + 4 + 1)),
    ):
        pieces = {name: spread(mesh, arguments[name], 1).requires_grad_() for name in names.split()}
        with Traffic() as traffic:
            op(**arguments | pieces)[0].to_local().sum().backward()
        assert traffic.sent == [summary, 2 * summary]


@on((2, 2))
def two_dimensions(mesh):
    _, lengths, mask = paddings(3, 7)
    weights = each("weight bias", (None, 0))
    agrees(mesh, unifops.causal_conv1d, conv(**lengths), each("x state", (0, 2)) | weights, silent=True)
    agrees(mesh, unifops.gated_delta, delta(**mask), each(TOKENS, (0, 2)) | {"state": (0, 1)}, silent=True)
    agrees(mesh, unifops.gated_delta, delta(**mask), each(TOKENS, (0, 0)) | {"state": None}, silent=True)
    agrees(mesh, unifops.attention, heads(), each("q", (2, 2)) | each("k v sinks", None), silent=True)
    dims = each("q k v", (0, 2)) | each("cache.keys cache.values", (0, 1)) | {"sinks": (None, 0)}
    agrees(mesh, unifops.rope_attention, heads(rope=Rope(4), cache=cache()), dims, silent=True)
    for dims, padding in itertools.product([(0, 1), (1, 2), (1, 1), (None, 1)], (lengths, mask)):
        agrees(mesh, unifops.causal_conv1d, conv(**padding), {"x": dims, "state": (None, 0)})
        agrees(mesh, unifops.gated_delta, delta(**padding), each(TOKENS, dims))


@on((2,))
def on_the_kernels(mesh):
    for op, arguments, names in (
        (unifops.causal_conv1d, conv(time=150, **paddings(3, 150)[2]), "x"),
        (unifops.gated_delta, delta(time=150, **paddings(3, 150)[2]), TOKENS),
    ):
        arguments = pytree.tree_map_only(differentiable, torch.Tensor.float, arguments)
        for dim in range(3):
            with unifops.use("cpu"), torch.autocast("cpu") if dim == 1 else nullcontext():
                agrees(mesh, op, arguments, each(names, dim), rtol=1e-4, atol=1e-5)


@on((2,))
def narrow_inputs_keep_their_dtypes_along_time(mesh):
    for op, arguments, names in ((unifops.causal_conv1d, conv(), "x"), (unifops.gated_delta, delta(), TOKENS)):
        arguments = pytree.tree_map_only(differentiable, torch.Tensor.bfloat16, arguments)
        results = op(**arguments | {name: spread(mesh, arguments[name], 1) for name in names.split()})
        torch.testing.assert_close(pytree.tree_map(whole, results), op(**arguments))


@on((2,))
def compiled(mesh):
    op = torch.compile(unifops.causal_conv1d, fullgraph=True, backend="aot_eager")

    def call(x, **arguments):
        return (op if isinstance(x, DTensor) else unifops.causal_conv1d)(x, **arguments)

    agrees(mesh, call, conv(width=2), {"x": 1, "weight": None})


@on((2,))
def a_policy_sees_whole_tensors(mesh):
    model = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.Linear(6, 4)).double()
    everything = {"enabled": True, "gemms": [*GEMMS], "tensors": TENSORS}
    section = {
        "enabled": True,
        "layers": {"layer_types": "all"},
        "transformer_engine": {"PerTensorScaling": everything},
    }
    apply_policy(model, {"section": section})
    parallel = parallelize_module(copy.deepcopy(model), mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    x, outcomes = random(3, 8), []
    for each in (model, parallel):
        (out := each(x)).square().sum().backward()
        outcomes.append([out + 0, *(whole(parameter.grad) for parameter in each.parameters())])
    torch.testing.assert_close(*outcomes)


def work(rank, world, store):
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world, timeout=patience)
    meshes = {shape: init_device_mesh("cpu", shape) for shape in sorted({shape for _, shape in CHECKS[world]})}
    for check, shape in CHECKS[world]:
        torch.manual_seed(0)
        with nullcontext() if check is compiled else unifops.use("reference"):
            check(meshes[shape])
        if not rank:
            print("passed", check.__name__, shape, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # DTensor would import it in every process

    world = int(sys.argv[1])
    torch.multiprocessing.start_processes(work, (world, sys.argv[2]), world, start_method="fork")
