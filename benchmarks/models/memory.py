"""The peak of one float32 training step, plainly or in a budget. It needs a process of its own."""

import math
from contextlib import nullcontext

import torch
from torch.utils._pytree import tree_leaves

import fullres
from fullres.tools.demo.peak import Peak

from .. import heap


def measure(architecture, side, limit=None, spill_dir=None):
    torch.set_flush_denormal(True)  # random weights make many, and each one is slow
    model, batch = architecture.prepare(side)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    given = sum(t.nbytes for t in (*model.parameters(), *model.buffers(), *tree_leaves(batch)))

    def step():
        torch.manual_seed(1)
        loss = architecture.objective.loss(model, *batch)
        loss.backward()
        optimizer.step()
        norms = [w.grad.norm().item() for w in model.parameters() if w.grad is not None]
        return {"loss": loss.item(), "gradient_norm": math.hypot(*norms)}

    facts = {"shape": list(batch[0].shape), "weights": sum(w.numel() for w in model.parameters())}
    return of_step(step, given, facts, limit, spill_dir)


def of_step(step, given, facts, limit, spill_dir):
    """What `step` returns, with its peak. That counts the `given` bytes of weights and inputs."""
    heap.forget_peak()
    peak = Peak(torch.device("cpu"))
    run = fullres.budget(limit, device="cpu", spill_dir=spill_dir) if limit else None
    try:
        with run or nullcontext():
            result = step()
    except fullres.BudgetError as error:
        return {"failure": str(error), "op": str(error).split("`")[1]}
    result |= {"peak_bytes": given + peak.read(), **facts}
    if run:
        report = run.report()
        result["spilled_bytes"] = report.spilled_bytes
        result["ops_whole"] = {
            entry.op: entry.largest_bytes
            for entry in sorted(report.ops_whole, key=lambda entry: entry.largest_bytes)
        }
    return result
