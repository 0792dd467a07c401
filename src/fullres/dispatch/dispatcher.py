"""Decides, op by op, between PyTorch's own kernel on whole tensors and the op's rule."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..devices.base import Backend
from ..devices.registry import is_host
from ..memory.oom import BudgetError, InternalOOM, is_pinning_refused
from ..memory.pool import MemoryPool
from ..ops.registry import Unsupported
from ..planner.cost_model import CostModel
from ..runtime.executor import Executor
from . import lazy, torch_private
from .fallback import run_whole
from .materialize import Materializer
from .meta import Prediction, predict
from .observer import Observer
from .oom_message import budget_error
from .op_info import OpCall
from .random_ops import RandomOps
from .routing import NOT_RUN, Router
from .storage_record import StorageRecord
from .storage_table import TRACKED, StorageTable
from .tiles_first import TilesFirst
from .usage import Usage, UsageMeter
from .whole_first import WholeFirst

_LONGEST_DEFERRAL = 4096  # ops
_OF_NO_MEMORY = {"is_pinned": False, "record_stream": None}  # their answers for a virtual tensor


class Engine:
    def __init__(
        self, backend: Backend, limit: int, tile: int | None, alive: Iterable[Tensor],
        between_tasks: Callable[[int, int], None], on_backward_end: Callable[[int], None],
        observe: Callable[["Engine"], Observer],
    ) -> None:  # fmt: skip
        self.backend, self.device, self.forced = backend, backend.device, tile is not None
        self.on_backward_end = on_backward_end
        piece = tile or backend.tile_size(limit)
        self.storages = StorageTable(self.device, min(TRACKED, piece), piece)
        self.pool = MemoryPool(limit, self.device, backend.probe, backend.below, self.storages)
        self.storages.pool = self.pool
        self.executor = Executor(CostModel(self.pool, backend, tile), between_tasks)
        self.materializer = Materializer(self.storages, self.executor, backend.folder)
        self.random_ops = RandomOps(self.pool, piece)
        self.large = piece + 1 if self.forced else piece // 4  # from here on, results stay lazy
        self.comfortable = limit // 8  # up to here, a gradient is resident when backward returns
        self.router: Router = (
            WholeFirst(backend, self.materializer, self.large)
            if backend.is_asynchronous and not self.forced
            else TilesFirst(backend, self.materializer, self.large, self.forced)
        )
        self._meter = UsageMeter(self.executor)
        self.observer = observe(self)
        self._backward_passes: set[int] = set()
        self._deferred = self.final_peak = 0
        for tensor in alive:
            self.storages.notice(tensor, activation=tensor.grad_fn is not None)
        self.pool.measure()

    def run(self, call: OpCall) -> Any:
        info = call.info
        try:
            return self._run(call)
        except InternalOOM as oom:
            raise self.budget_error(oom, info.name, call.records) from None
        except RuntimeError as error:
            # Where little memory can be pinned, as under WSL2, the slabs may have taken it all.
            if is_host(call.device) and is_pinning_refused(error) and self.pool.below.unpin():
                torch_private.empty_pinned_cache()
                return self.run(call)
            if not isinstance(error, torch.OutOfMemoryError):
                raise
            refused = InternalOOM(predict(call).need)
            raise self.budget_error(refused, info.name, call.records) from error

    def budget_error(
        self, oom: InternalOOM, op: str, arguments: Iterable[StorageRecord] = ()
    ) -> BudgetError:
        """Return the error to raise because `op`, or deferred work that it needs, did not fit."""
        return budget_error(self.storages, oom, self.observer.locate(op), arguments)

    def evaluate(self, tensors: Iterable[Tensor]) -> None:
        """Compute these tensors in one go, so that they share the passes over their inputs."""
        records = filter(None, map(self.storages.find, tensors))
        self.materializer.settle(list(dict.fromkeys(records)))

    def usage(self) -> Usage:
        """Return how many bytes each remedy has served so far, and what set the pace."""
        return self._meter.read(self.router.replayed_bytes)

    def lift_limit(self) -> None:
        """Let tensors come back as far as the device has room, now that the budget is ending."""
        probe = self.backend.probe
        if self.storages.virtual_bytes:
            self.final_peak = probe.peak()
            probe.stop()
            self.pool.widen(probe.used() + probe.spare())

    def close(self) -> None:
        try:
            self.observer.close()  # its warnings may have been made errors
        finally:
            self.router.close()
            self.storages.records.clear()
            self.pool.close()
            self.backend.probe.stop()

    def _run(self, call: OpCall) -> Any:
        info = call.locate(self.storages).info
        number = torch_private.backward_pass()
        if number >= 0 and number not in self._backward_passes:
            self._watch_backward(number)
        turns = (number >= 0) is not self.observer.in_backward
        if turns or call.records or info.name == "convolution":
            self.observer.before_op(call)
        if self.router.under_pressure or call.virtual:
            self.backend.follow_stream()
        if call.virtual and info.name in _OF_NO_MEMORY:
            return _OF_NO_MEMORY[info.name]
        if (returned := self.router.try_eagerly(call, number)) is not NOT_RUN:
            return returned
        if info.is_foreach and isinstance(call.args[0], (list, tuple)) and len(call.args[0]) > 1:
            return self._one_by_one(call)
        prediction = predict(call)
        has_rule = (info.rule is not None or info.is_rng) and prediction.results is not None
        if has_rule and self._worth_deferring(call, prediction) and (built := self._build(call)):
            return self._commit(call, built)
        try:
            return self._whole(call, prediction)
        except (InternalOOM, torch.OutOfMemoryError):
            if not has_rule or not info.is_repeatable or not (built := self._build(call)):
                raise
        return self._commit(call, built)

    def _worth_deferring(self, call: OpCall, prediction: Prediction) -> bool:
        if call.device != self.device:
            return call.info.name in ("copy", "_to_copy")
        return self.router.prefers_tiles(call, prediction)

    def _build(self, call: OpCall) -> lazy.Built | None:
        info, layouts = call.info, predict(call, exact=True).results
        if layouts is None:
            return None
        if info.in_place and torch_private.backward_pass() >= 0:
            self._let_wait(call.args[0])
        rule = info.rule or self.random_ops.rule(info, call.tensors)
        origin = self.observer.locate(info.name)
        try:
            return lazy.build(self.storages, info, rule, call.args, call.kwargs, layouts, origin)
        except Unsupported:
            return None

    def _let_wait(self, target: Tensor) -> None:
        """Make a gradient that is being accumulated into lazy, so that the sum can wait too."""
        record = self.storages.track(target)
        entire = 0 < target.nbytes == record.nbytes <= self.comfortable
        if not record.is_virtual and entire and self.storages.can_move(record):
            self.storages.make_lazy(record, spill=False)
            self.materializer.waiting[record.key] = record

    def _commit(self, call: OpCall, built: lazy.Built) -> Any:
        info, storages = call.info, self.storages
        self.observer.deferred(built)
        storages.touch(call.records)
        for tensor in call.tensors:
            record = storages.find(tensor)
            if record is not None and record.borrows and storages.has_escaped(record):
                storages.copy_on_write(record, unseen=True)  # the mode would not see it change
        if call.device != self.device and not info.in_place:
            return lazy.export(self.materializer, built, call.device, call.kwargs.get("pin_memory"))
        waits = torch_private.backward_pass() >= 0
        activation = call.makes_activation()
        results = lazy.commit(storages, self.materializer, built, activation, self.large, waits)
        self._meter.tiled_bytes += sum([node.nbytes for node, _ in built.results if node])
        self.observer.memory_changed()
        self._deferred += 1
        if self._deferred >= _LONGEST_DEFERRAL:  # else a loop that reads nothing would never run
            self._deferred = 0
            self.materializer.compute(
                [], [record.node for record in storages.virtual_records() if record.node]
            )
        if info.in_place:
            return call.args[0]
        return results[0] if built.single else tuple(results)

    def _whole(self, call: OpCall, prediction: Prediction) -> Any:
        returned = run_whole(self.materializer, call, prediction)
        size = max([prediction.nbytes, *[r.nbytes for r in call.virtual if not r.is_virtual]])
        if size >= self.large and (call.info.rule is None or call.info.last_resort):
            self.observer.ran_whole(call.info.name, size)
        return returned

    def _one_by_one(self, call: OpCall) -> Any:
        """Run an op over lists of tensors once per element, so that only those need be resident."""
        results: list[Tensor] = []
        for i in range(len(call.args[0])):
            args = tuple(
                a[i : i + 1] if isinstance(a, (list, tuple)) or _is_scalar_list(call, a) else a
                for a in call.args
            )
            kwargs = {k: a[i : i + 1] if isinstance(a, list) else a for k, a in call.kwargs.items()}
            results += self._run(OpCall(call.info, args, kwargs)) or []
        return results if call.info.returns_tensors else None

    def _watch_backward(self, number: int) -> None:
        if not self._backward_passes:
            storages = self.storages
            self._meter.kept_bytes += storages.nbytes - storages.state_bytes + self.pool.resident
        self._backward_passes.add(number)
        torch_private.after_backward(lambda: self.on_backward_end(number))

    def finish_backward(self, number: int) -> None:
        """Materialize the gradients before `backward` returns, for code that reads them unseen."""
        self._backward_passes = {n for n in self._backward_passes if n < number}
        virtual = [s for s in self.storages.virtual_records() if s.born_in == number]
        due = [
            *self.materializer.waiting.values(),
            *[s for s in virtual if s.nbytes <= self.comfortable],
        ]
        self.materializer.waiting.update((record.key, record) for record in due)
        self.materializer.materialize(due)
        self.materializer.waiting.clear()
        self.pool.refresh()
        self._deferred = 0
        self.router.end_backward(number)


def _is_scalar_list(call: OpCall, argument: Any) -> bool:
    """Return whether this tensor holds the scalars of `_foreach_addcdiv_` or its kin."""
    return isinstance(argument, Tensor) and argument.dim() == 1 and "addc" in call.info.name
