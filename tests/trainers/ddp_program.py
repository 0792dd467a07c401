"""Two ranks train with synchronised norms, on unequal shares. It knows nothing of budgets.

`python ddp_program.py spawn` and `fork` start the ranks, and under torchrun it is one of them.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from trainers import sync_kernels
from trainers.comparing import pictures, segmenter

SHARES, STEPS = [slice(0, 1), slice(1, 3)], 2


def train(model, share, ranks):
    """The mean of the ranks' losses is the mean over the whole batch."""
    images, labels = pictures(3, 256, 288).tensors
    steps = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(STEPS):
        steps.zero_grad()
        loss = F.cross_entropy(model(images[share]), labels[share], reduction="sum")
        (loss * ranks / labels.numel()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        steps.step()


def rank_main(rank, method):
    dist.init_process_group("gloo", init_method=method, rank=rank, world_size=2)
    kernels = sync_kernels.registered()
    torch.manual_seed(rank)  # the first rank's weights must reach the other
    model = segmenter(sync_kernels.Synchronised)
    train(nn.parallel.DistributedDataParallel(model), SHARES[rank], 2)
    torch.save(model.state_dict(), f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
    del kernels


if __name__ == "__main__":
    if "RANK" in os.environ:
        rank_main(int(os.environ["RANK"]), "env://")
    else:
        store = "file://" + os.path.abspath("store")
        torch.multiprocessing.start_processes(rank_main, [store], 2, start_method=sys.argv[1])
