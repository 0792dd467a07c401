"""Lets a tensor that is still in its file pass between processes as a description.

A data loader's worker would otherwise decode all of it into shared memory. Unlike the patches of a
budget this stays once it is installed, since a loader may start outside any budget.
"""

import io
import marshal
import pickle
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from multiprocessing.reduction import ForkingPickler
from pkgutil import resolve_name
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import get_worker_info

from ..diagnostics.source_location import locate_op
from ..dispatch.execute import quantile
from ..dispatch.files import unbounded
from ..dispatch.files.file_tensor import FileTensor, as_file_tensor, as_plain, read_whole, with_type
from ..dispatch.files.graph_copy import is_intact, portable, reads_a_file, stored_inputs
from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from ..ir.box import Shape
from ..ir.node import Node, SourceLocation
from ..ir.traversal import pending
from ..ops.registry import Layout, Unsupported
from ..sizes import MIB, format_size
from . import quantiles
from .patch import wrap

_MOST_STORED = 16 * MIB  # of constants in a description, such as a mean or a filter
_for_good = ExitStack()
_whole_reads: list[tuple[SourceLocation, int]] = []  # In a worker, it goes with the next tensor.
_said: list[SourceLocation] = []


def lazy_tensor(node: Node, strides: Shape) -> Tensor:
    """Return a tensor on the host with the values of a node that belongs to no engine."""
    _install()
    is_watched = unbounded.is_watched()
    if is_watched:
        torch.empty(0, device="cpu")  # A budget chooses its device at an op.
    with unbounded.in_use():
        storages = unbounded.engine_for(torch.device("cpu")).storages
        tensor = storages.new_virtual(node, Layout(node.shape, strides, node.dtype), True)
    if not is_watched:
        # The modes of `estimate` and `verify` must see every op, as on any tensor in memory.
        is_observed = torch_private.is_under_a_mode() and get_worker_info() is None
        return read_whole(tensor) if is_observed else as_file_tensor(tensor)
    if (session := Session.current) and session.idle_engine():
        with session.working("imread") as engine:
            unbounded.adopt([tensor], engine)
    return tensor


@cache
def _install() -> None:
    if not quantiles.in_a_session.missing():
        _for_good.enter_context(quantile.without_sorting())
    collators = resolve_name(torch_private.COLLATORS)
    module = import_module(collators[Tensor].__module__)  # MONAI calls the function by its name.
    wrap(module, name := collators[Tensor].__name__, _collate)
    collators[Tensor] = getattr(module, name)
    ForkingPickler.register(Tensor, _reduce)
    ForkingPickler.reducer_override = _reduce_first  # type: ignore[method-assign, assignment]
    unbounded.before_a_whole_read.append(_note_whole_read)


def _collate(original: Callable[..., Tensor], batch: list[Tensor], **options: Any) -> Tensor:
    """Compute a small batch of patches here, on the worker's core, and leave any other lazy."""
    if any(isinstance(sample, FileTensor) for sample in batch):
        sizes = [sample.nbytes for sample in batch]
        if max(sizes) > unbounded.TILE or sum(sizes) > unbounded.share or not get_worker_info():
            return torch.stack(batch)
        batch = list(map(_computed, batch))
    return original(batch, **options)


def _computed(sample: Tensor) -> Tensor:
    if not isinstance(sample, FileTensor):
        return sample
    values = unbounded.exposed(as_plain(sample), "__reduce_ex__")
    return with_type(values, getattr(sample, "own_type", Tensor), vars(sample))


def _note_whole_read(nbytes: int) -> None:
    if get_worker_info() and not _whole_reads:
        _whole_reads.append((locate_op(""), nbytes))


def _say_once(origin: SourceLocation, nbytes: int, tensor: Tensor) -> Tensor:
    """Warn in the main process, which outlives the workers of each epoch."""
    if not _said:
        _said.append(origin)
        warnings.warn_explicit(
            "fullres: a step of a data loader needs all pixels of a sample at once, so each "
            f"worker holds {format_size(nbytes)} or more, outside any budget. NumPy does that, and "
            "so does a large tensor that is not from the file, such as torch.randn(x.shape) where "
            "torch.randn_like(x) would do. Or do the step after the loader, inside the budget.",
            UserWarning, origin.file or "<data loader>", origin.line,
        )  # fmt: skip
    return tensor


def _reduce_first(pickler: Any, item: Any) -> Any:
    """Reduce what no table of types can, since a lazy subclass equals its library's own."""
    if _whole_reads and isinstance(item, Tensor):
        return _say_once, (*_whole_reads.pop(), item)
    if not isinstance(item, FileTensor):
        return NotImplemented
    if kind := getattr(item, "own_type", None):
        return with_type, (as_file_tensor(item), kind, vars(item))
    return _reduce(item)


def _reduce(tensor: Tensor) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    try:
        is_patch = tensor.numel() * tensor.itemsize <= unbounded.TILE and get_worker_info()
        may_wait = tensor.is_cpu and not tensor.requires_grad and not is_patch
        node = _portable_node(tensor) if may_wait else None
        if node is not None:
            strides = torch.empty_like(tensor, device="meta").stride()
            return _rebuild, (_describe(node), strides)
    except (Unsupported, pickle.PicklingError, TypeError):  # Then its values must travel.
        pass
    if isinstance(tensor, FileTensor) or unbounded.record_of(tensor):
        tensor = unbounded.exposed(as_plain(tensor), "__reduce_ex__")
    return reduce_tensor(tensor)


def _portable_node(tensor: Tensor) -> Node | None:
    with unbounded.in_use():
        if unbounded.record_of(tensor):
            return _if_light(unbounded.engines[tensor.device].storages.node_of(tensor))
    session = Session.current
    if session is None or session.engine is None or not session.engine.storages.find(tensor):
        return None
    with session.working("a data loader") as engine:
        record = engine.storages.find(tensor)
        if record is None or record.node is None:
            return None
        return _if_light(engine.storages.node_of(tensor))


def _if_light(node: Node) -> Node | None:
    stored = sum([source.nbytes for source in stored_inputs(node) if source.is_stored])
    suits = stored <= _MOST_STORED and reads_a_file(node) and is_intact(node)
    return portable(node, {}) if suits else None


def _describe(node: Node) -> bytes:
    """Return the graph as a list, inputs first, since a deep one would overflow pickle's stack."""
    nodes = [*stored_inputs(node), *pending([node])]
    places = {each: place for place, each in enumerate(nodes)}
    rows = [(n.shape, n.dtype, n.data, n.tile_op, [places[i] for i in n.inputs]) for n in nodes]
    with io.BytesIO() as file, torch_private.below_the_mode():
        _KernelPickler(file, pickle.HIGHEST_PROTOCOL).dump(rows)
        return file.getvalue()


def _rebuild(description: bytes, strides: Shape) -> Tensor:
    nodes: list[Node] = []
    for shape, dtype, data, tile_op, inputs in pickle.loads(description):
        nodes.append(Node(shape, dtype, tile_op, [nodes[place] for place in inputs]))
        nodes[-1].data = data
    return lazy_tensor(nodes[-1], strides)


class _KernelPickler(pickle.Pickler):
    """Also pickles the closures and ATen ops from which rules make their kernels."""

    def reducer_override(self, item: Any) -> Any:
        if name := torch_private.name_of_op(item):
            return _op, name
        if type(item) is not FunctionType or "<" not in item.__qualname__:
            return NotImplemented
        if not item.__module__.startswith("fullres."):
            return NotImplemented
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        code = marshal.dumps(item.__code__)
        return _closure, (item.__module__, code, cells, item.__defaults__, item.__kwdefaults__)


def _op(namespace: str, name: str, overload: str) -> Any:
    packet = getattr(getattr(torch.ops, namespace), name)
    return getattr(packet, overload) if overload else packet


def _closure(module: str, code: bytes, cells: list[Any], defaults: Any, named: Any) -> FunctionType:
    scope, closure = vars(import_module(module)), tuple(map(CellType, cells))
    function = FunctionType(marshal.loads(code), scope, None, defaults, closure)
    function.__kwdefaults__ = named
    return function
