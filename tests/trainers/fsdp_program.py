"""Two ranks train a model that `fully_shard` has split. It knows nothing of budgets."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

WIDTH, DEPTH, STEPS = 130, 3, 2  # The last layer's three channels are padded to two shards.


def network():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1), nn.GroupNorm(5, WIDTH), nn.GELU())
        for _ in range(DEPTH)
    ]
    return nn.Sequential(nn.Conv2d(3, WIDTH, 3), *blocks, nn.Conv2d(WIDTH, 3, 1)).double()


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model[1:-1]:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh)


def train(model, share, side, foreach=None):
    """Return the whole weights. The mean of the ranks' losses is the mean over the batch."""
    images = torch.arange(6.0 * side**2, dtype=torch.float64).sin().view(2, 3, side, side)
    steps = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, foreach=foreach)
    for _ in range(STEPS):
        steps.zero_grad()
        model(images[share]).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        steps.step()
    weights = [weight.detach() for weight in model.parameters()]
    return [w.full_tensor() if hasattr(w, "full_tensor") else w for w in weights]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.save(train(sharded(network()), slice(rank, rank + 1), int(sys.argv[1])), f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
