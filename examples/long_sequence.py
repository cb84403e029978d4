"""Shards a padded batch along time, through a conv and the delta rule, and checks it against one process.

torchrun --standalone --nproc-per-node 2 examples/long_sequence.py
"""

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import unifops

TIME, HEADS, DIM = 1001, 2, 32
LENGTHS = [TIME, 300]  # the second row ends in the first process


def mixer(x, taps, beta, log_decay):
    mixed, _ = unifops.causal_conv1d(x, taps, activation="silu", lengths=LENGTHS)
    q, k, v = mixed.unflatten(2, (3, HEADS, DIM)).unbind(2)
    return unifops.gated_delta(q, k, v, beta=beta, log_decay=log_decay, qk_l2norm=True, lengths=LENGTHS)


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    x, taps = torch.randn(2, TIME, 3 * HEADS * DIM), torch.randn(3 * HEADS * DIM, 4, requires_grad=True)
    beta, log_decay = torch.rand(2, TIME, HEADS), -torch.rand(2, TIME, HEADS) / 100

    x_part, beta_part, decay_part = (distribute_tensor(each, mesh, [Shard(1)]) for each in (x, beta, log_decay))
    shared_taps = distribute_tensor(taps, mesh, [Replicate()])
    out, state = mixer(x_part, shared_taps, beta_part, decay_part)
    out.square().sum().backward()

    expected, expected_state = mixer(x, taps, beta, log_decay)
    expected.square().sum().backward()
    pairs = {"output": (out, expected), "state": (state, expected_state), "gradient": (shared_taps.grad, taps.grad)}
    for name, (sharded, alone) in pairs.items():
        error = (sharded.full_tensor() - alone).norm() / alone.norm()
        if dist.get_rank() == 0:
            print(f"{name:<8} {sharded.placements[0]!s:<8} relative error {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
