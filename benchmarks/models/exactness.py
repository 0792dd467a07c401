"""One step in float64 with tiles forced, against the same step in plain PyTorch."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode

import fullres
from fullres.sizes import KIB

TOLERANCE = 1e-8
_FLOOR = 1e-4  # of the largest gradient: a bias before a norm has only rounding noise for its own
_TILES = 256  # to the activations that a step saves. More would only add Python's time.
_SMALLEST_TILE = 4 * KIB


def measure(architecture):
    with _in_float64():
        model, batch = architecture.prepare(architecture.tiny)
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        with _saved_activations(model) as sizes:
            want = _step(architecture, model, batch)
        for name, buffer in buffers.items():
            model.get_buffer(name).copy_(buffer)
        return compare(want, lambda: _step(architecture, model, batch), list(sizes.values()))


def compare(want, step, sizes):
    """Runs `step` with tiles that suit activations of these sizes, against its plain results."""
    tile = max(_SMALLEST_TILE, min(sum(sizes) // _TILES, max(sizes) // 4))
    with fullres.budget("2GiB", device="cpu", tile=tile) as run:
        got = step()
    report = run.report()
    error, worst = largest_error(got, want)
    gradients = [tensor for name, tensor in want.items() if name.endswith(".grad")]
    return {
        "error": error,
        "worst": worst,
        "gradients": len(gradients),
        "silent": sum(not gradient.any() for gradient in gradients),
        "tile_bytes": tile,
        "calls_tiled": sum(report.ops_tiled.values()),
        "ops_whole": sorted({entry.op for entry in report.ops_whole}),
    }


def is_exact(result):
    return "failure" not in result and result["error"] <= TOLERANCE and result["calls_tiled"] > 0


def largest_error(got, want):
    """Relative to each tensor's largest element, with the name of that tensor."""
    if got.keys() != want.keys():
        return float("inf"), min(got.keys() ^ want.keys())
    largest = max(float(t.abs().max()) for name, t in want.items() if name.endswith(".grad"))

    def error(name):
        a, b = got[name].double(), want[name].double()
        scale = max(float(b.abs().max()), _FLOOR * largest * name.endswith(".grad")) or 1
        return float(((a - b).abs().max() / scale).nan_to_num(torch.inf, torch.inf))

    return max((error(name), name) for name in want if want[name].numel())


def _step(architecture, model, batch):
    torch.manual_seed(1)
    model.zero_grad()
    loss = architecture.objective.loss(model, *batch)
    loss.backward()
    return {
        "loss": loss.detach(),
        "random stream": torch.get_rng_state(),
        **{f"{name}.grad": w.grad for name, w in model.named_parameters() if w.grad is not None},
        **{name: buffer.clone() for name, buffer in model.named_buffers()},
    }


@contextmanager
def _saved_activations(model):
    """Gives the size of each storage that autograd saves, weights aside."""
    weights, sizes = {weight.data_ptr() for weight in model.parameters()}, {}

    def note(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


class _Widened(TorchFunctionMode):
    """Many models ask for float32 by name, for a softmax or a loss. They get float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(argument):
            return torch.float64 if argument is torch.float32 else argument

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})


@contextmanager
def _in_float64():
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widened():
            yield
    finally:
        torch.set_default_dtype(default)
