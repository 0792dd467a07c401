"""Trains a small network on handwritten digits until it converges, plainly and in a tight budget.

The data are the UCI optical digits of E. Alpaydin and C. Kaynak, as scikit-learn ships them.
"""

import argparse
import sys
from contextlib import nullcontext

import torch
from sklearn.datasets import load_digits
from torch import nn

import fullres
from fullres.sizes import format_size

from . import markdown

TESTED, BATCH, SIDE = 517, 256, 32
ALLOWED = 0.01  # of accuracy. Runs from other seeds differ by as much.


def network():
    layers = [nn.Upsample(SIDE, mode="bilinear")]
    for inputs, outputs in ((1, 16), (16, 24), (24, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        layers += [nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(SIDE * SIDE // 2, 10))


def train(images, labels, epochs):
    """The last epoch's mean loss, and the accuracy on digits that it has not seen."""
    torch.manual_seed(0)
    tested, trained = torch.randperm(len(images)).split([TESTED, len(images) - TESTED])
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        losses = []
        for batch in trained[torch.randperm(len(trained))].split(BATCH):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        schedule.step()
    with torch.no_grad():
        right = model.eval()(images[tested]).argmax(1) == labels[tested]
    return sum(losses) / len(losses), right.sum().item() / TESTED


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--budget", default="48MiB")
    args = parser.parse_args()
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    run, accuracies = fullres.budget(args.budget, device="cpu"), []
    print(markdown.header("", "last epoch's loss", f"accuracy on {TESTED} other digits"))
    for name, context in (("plain", nullcontext()), (f"fullres, {args.budget}", run)):
        with context:
            loss, accuracy = train(images, torch.tensor(digits.target), args.epochs)
        accuracies.append(accuracy)
        print(markdown.row(name, f"{loss:.4f}", f"{accuracy:.1%}"), flush=True)
    report = run.report()
    print(
        f"\n{sum(report.ops_tiled.values())} ops tiled, {format_size(report.spilled_bytes)} spilled"
    )
    return int(not report.spilled_bytes or abs(accuracies[0] - accuracies[1]) > ALLOWED)


if __name__ == "__main__":
    sys.exit(main())
