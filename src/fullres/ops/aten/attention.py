"""Fused attention, split by samples, heads, queries and keys. Each tile calls the op's own kernel.

Forward tiles with other keys are merged by their log-sum-exps. The backward kernel takes the merged
one, so its tiles simply add up.
"""

from collections.abc import Sequence
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ir.box import Box, Interval, ceil_div, extent
from ...ir.node import Node, wide
from ..primitives.joint import JointResult, jointly
from ..primitives.map import Axes, cast, filled, mapped
from ..primitives.movement import expand, narrow, overlay, reshape, without_repeats
from ..registry import RuleContext, require, rule

_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
_MASKS = ("attn_mask", "attn_bias")
_PER_QUERY = ("query", "out", "grad_out", "grad_out_", "logsumexp")
_PER_KEY = ("key", "value")
# The axes of the domain: samples, key heads, the query heads of one key head, queries and keys.
_QUERIES, _KEYS, _PAIRS = (0, 1, 2, 3), (0, 1, 4), (0, 1, 2, 3, 4)
# A forward tile ends with three columns. The log-sum-exp is the sum of the first two, which stay
# apart since a huge mask would absorb the second. The third is what the kernel itself has returned.
_STATISTICS = 3
_ALIGNMENT = 16  # elements, for each row of a mask


class _Piece(NamedTuple):
    """The queries and keys of one kernel call, counted from the corner of its tile."""

    queries: slice
    keys: slice
    is_causal: bool


class _Attention:
    """Calls one op on parts of its arguments. It keeps no node."""

    def __init__(self, call: RuleContext, named: dict[str, Any]) -> None:
        query, key, value = named["query"], named["key"], named["value"]
        require(named["dropout_p"] == 0 and not named.get("return_debug_mask"))
        require(query and key and value and query.rank == key.rank == value.rank == 4)
        require(query.shape[0] == key.shape[0] and key.shape[:3] == value.shape[:3])
        require(query.shape[1] % key.shape[1] == 0)
        group = query.shape[1] // key.shape[1]
        self.domain = (*key.shape[:2], group, query.shape[2], key.shape[2])
        self.op, self.width, self.dtype = call.op, value.shape[3], wide(query.dtype)
        self.names = [name for name, item in named.items() if isinstance(item, Node)]
        self.options = {name: item for name, item in named.items() if name not in self.names}
        self.mask = next((name for name in _MASKS if name in self.names), None)
        self.is_causal = named["is_causal"]
        # Query i sees the keys up to i + offset. Only CUDA's flash kernel aligns the last ones.
        aligns_ends = "flash" in call.name and "cpu" not in call.name
        self.offset = key.shape[2] - query.shape[2] if aligns_ends else 0
        self.pads_sums = "efficient" in call.name and torch.version.hip is None
        self.sums_rank = named["logsumexp"].rank if "logsumexp" in self.names else 3
        self.flops = 2.0 * prod(self.domain) * (query.shape[3] + self.width)

    def inputs(self, named: dict[str, Any]) -> tuple[list[Node], list[Axes]]:
        """Return the arguments with their heads in groups, and the axes that each follows."""
        pairs = [self._input(name, named[name]) for name in self.names]
        return [node for node, _ in pairs], [axes for _, axes in pairs]

    def _input(self, name: str, node: Node) -> tuple[Node, Axes]:
        samples, heads, group, queries, keys = self.domain
        if name == "logsumexp":
            node = reshape(narrow(node, 2, 0, queries), (samples, heads * group, queries, 1))
        if name in _PER_QUERY:
            return reshape(node, (*self.domain[:4], node.shape[3])), (*_QUERIES, None)
        if name in _PER_KEY:
            return node, (*_KEYS, None)
        if name in _MASKS:  # It stays a broadcast, unless a causal mask has to be put into it.
            node = without_repeats(expand(node, (samples, heads * group, queries, keys)))
            grouped = (heads, group) if node.shape[1] > 1 else (1, 1)
            node = reshape(node, (node.shape[0], *grouped, *node.shape[2:]))
            rows = queries if self.is_causal else node.shape[3]
            return expand(node, (*node.shape[:3], rows, keys)), _PAIRS
        return node, [None] * node.rank

    def forward(self, box: Box, *tiles: Tensor) -> Tensor:
        """Return the output for these keys alone, with the statistics by which to merge it."""
        box = (*box[:4], box[5])
        shape, total = (*extent(box[:4]), self.width + _STATISTICS), None
        for piece in self._pieces(box):
            arguments, mask = self._arguments(box, piece, tiles)
            if "compute_log_sumexp" in arguments:
                arguments["compute_log_sumexp"] = True
            out, sums = self.op(**arguments)[:2]
            sums = sums.flatten(2)[..., : out.shape[2], None].to(self.dtype)
            is_partial = mask is not None and mask.shape[-1] < self.domain[4]
            part = _packed(out, sums, mask if is_partial else None).unflatten(1, shape[1:3])
            if total is None and part.shape == shape:
                total = part
            else:
                total = self._without_keys(shape, part) if total is None else total
                _merge(total[..., piece.queries, :], part)
        return self._without_keys(shape, tiles[0]) if total is None else total

    def backward(self, outputs: Sequence[JointResult], box: Box, *tiles: Tensor) -> list[Tensor]:
        """Return what these queries and keys add to each gradient."""
        lengths, totals = extent(box), list[Any]([None] * len(outputs))
        shapes = [(*[lengths[axis] for axis in each.axes], *each.whole) for each in outputs]
        for piece in self._pieces(box):
            parts = self.op(**self._arguments(box, piece, tiles)[0])
            for place, (part, output, shape) in enumerate(zip(parts, outputs, shapes)):
                part = part if output.axes is _KEYS else part.unflatten(1, lengths[1:3])
                if totals[place] is None and part.shape == shape:
                    totals[place] = part.to(output.dtype)
                    continue
                if totals[place] is None:
                    totals[place] = part.new_zeros(shape, dtype=output.dtype)
                spans = {3: piece.queries, 4: piece.keys}
                totals[place][tuple([spans.get(a, slice(None)) for a in output.axes])].add_(part)
        return [
            tiles[0].new_zeros(shape, dtype=output.dtype) if total is None else total
            for total, output, shape in zip(totals, outputs, shapes)
        ]

    def _without_keys(self, shape: Sequence[int], like: Tensor) -> Tensor:
        total = like.new_zeros(shape, dtype=self.dtype)
        total[..., -_STATISTICS].fill_(-inf)
        return total

    def _pieces(self, box: Box) -> list[_Piece]:
        """Cut a tile into what its queries see in full, and one square on the diagonal."""
        queries, keys = extent(box[3:])
        if not self.is_causal or (queries, keys) == self.domain[3:]:
            return [_Piece(slice(0, queries), slice(0, keys), self.is_causal)]
        shift = self._diagonal(box)
        first, end = (min(max(key, 0), keys) for key in (shift, shift + queries))
        spans: list[tuple[Interval, Interval, bool]] = [
            ((0, queries), (0, first), False),
            ((first - shift, end - shift), (first, end), True),
            ((end - shift, queries), (first, end), False),
        ]
        if self.mask:
            spans = [((0, queries), (0, end), False)]
        return [
            _Piece(slice(*rows), slice(*columns), is_causal)
            for rows, columns, is_causal in spans
            if rows[0] < rows[1] and columns[0] < columns[1]
        ]

    def _diagonal(self, box: Box) -> int:
        """Return the last key that a tile's first query sees, counted from its first key."""
        return box[3][0] + self.offset - box[4][0]

    def _arguments(
        self, box: Box, piece: _Piece, tiles: Sequence[Tensor]
    ) -> tuple[dict[str, Any], Tensor | None]:
        """Return the arguments of one call as CUDA's kernels want them, and its mask unexpanded."""
        arguments, mask = self.options | {"is_causal": piece.is_causal}, None
        samples, heads, group = extent(box[:3])
        queries, keys = (span.stop - span.start for span in piece[:2])  # type: ignore[union-attr]
        for name, tile in zip(self.names, tiles):
            if name == "logsumexp":
                tile = self._sums(tile.flatten(1, 2)[:, :, piece.queries, 0])
            elif name in _PER_QUERY:
                tile = _by_token(tile.flatten(1, 2)[:, :, piece.queries])
            elif name in _PER_KEY:
                tile = _by_token(tile[:, :, piece.keys])
            elif name in _MASKS:
                mask = tile.flatten(1, 2)[..., piece.keys]
                if self.is_causal and not piece.is_causal:
                    hidden = mask.new_ones(queries, keys, dtype=torch.bool)
                    mask = mask.masked_fill(hidden.triu_(self._diagonal(box) + 1), -inf)
                tile = _aligned(mask).expand(samples, heads * group, queries, keys)
            arguments[name] = tile
        if "max_q" in arguments:
            arguments |= {"max_q": queries, "max_k": keys}
        return arguments, mask

    def _sums(self, tile: Tensor) -> Tensor:
        """Return log-sum-exps as the forward kernel would have left them for these queries."""
        length = tile.shape[2]
        padded = ceil_div(length, 32) * 32 if self.pads_sums else length
        sums = tile.new_full((*tile.shape[:2], padded), inf)
        sums[..., :length].copy_(tile)
        return sums[..., None] if self.sums_rank == 4 else sums


def _by_token(tile: Tensor) -> Tensor:
    """Return a copy in which a token's heads lie side by side.

    The efficient backward kernel assumes that of `out`, whose stride it never reads.
    """
    samples, heads, length, width = tile.shape
    return tile.new_empty(samples, length, heads, width).transpose(1, 2).copy_(tile)


def _aligned(mask: Tensor) -> Tensor:
    *outer, step = mask.stride()
    if step == 1 and not any(n % _ALIGNMENT for n in (*outer, mask.storage_offset())):
        return mask
    keys = mask.shape[-1]
    padded = mask.new_empty(*mask.shape[:-1], ceil_div(keys, _ALIGNMENT) * _ALIGNMENT)
    return padded[..., :keys].copy_(mask)


def _absorbs(level: Tensor) -> Tensor:
    """Return where a mask is so large that adding a score to it changes nothing."""
    return level + 16 == level


def _packed(out: Tensor, sums: Tensor, mask: Tensor | None) -> Tensor:
    """Put a kernel's results side by side.

    Where the mask hides all keys of a query, kernels return a log-sum-exp of zero or another
    stand-in. Such keys weigh as much as their mask says.
    """
    level, rest = sums, torch.zeros_like(sums)
    if mask is not None:
        highest = mask.amax(-1, keepdim=True)
        count = (mask == highest).sum(-1, keepdim=True).to(sums.dtype)
        hidden = _absorbs(highest := highest.to(sums.dtype))
        level, rest = torch.where(hidden, highest, sums), torch.where(hidden, count.log_(), rest)
        out = out.masked_fill_(highest == -inf, 0)
    return torch.cat([out, level, rest, sums], 3)


def _merge(total: Tensor, part: Tensor) -> Tensor:
    """Add the attention to further keys to `total`, in place."""
    (out, level, rest, own), (new, new_level, new_rest, new_own) = (
        tile.split([tile.shape[-1] - _STATISTICS, 1, 1, 1], -1) for tile in (total, part)
    )
    highest = torch.maximum(level, new_level)
    base = highest.clamp(min=torch.finfo(highest.dtype).min)
    weight, new_weight = level - base + rest, new_level - base + new_rest
    statistics = highest, weight.logaddexp(new_weight), own.where(level >= new_level, new_own)
    statistics_of_both = torch.cat(statistics, -1)
    out.lerp_(new, (new_weight - weight).sigmoid_().nan_to_num_(0))
    total[..., -_STATISTICS:].copy_(statistics_of_both)
    return total


def _log_sum_exp(statistics: Tensor) -> Tensor:
    level, rest, own = statistics.unbind(-1)
    return torch.where(_absorbs(level), own, level + rest)


def _named(call: RuleContext, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(call.argument_names, args)) | kwargs


@rule(*[f"_scaled_dot_product_{name}" for name in _KERNELS], empty="as None")
def attention(call: RuleContext, *args: Any, **kwargs: Any) -> tuple[Node | None, ...]:
    """The results after the first two are lengths, and seeds that only dropout reads."""
    named, (out, sums, *others) = _named(call, args, kwargs), call.results
    kernel = _Attention(call, named)
    inputs, axes = kernel.inputs(named)
    rows, width = kernel.domain[:4], kernel.width
    packed = mapped(
        kernel.forward, (*rows, width + _STATISTICS), kernel.dtype, inputs,
        [[5 if axis == 4 else axis for axis in each] for each in axes],
        reduced=kernel.domain[4:], unsplit=[4], order=(*_QUERIES, 5), merge=_merge, boxed=True,
        flops=kernel.flops, temporaries=1.5, is_pairwise=True,
    )  # fmt: skip
    result, merged = cast(reshape(narrow(packed, 4, 0, width), out.shape), out.dtype), None
    if named.get("compute_log_sumexp", True):
        statistics = narrow(packed, 4, width, _STATISTICS)
        merged = mapped(_log_sum_exp, rows, kernel.dtype, [statistics], [(*_QUERIES, None)])
        merged = cast(reshape(merged, out.shape[:3]), sums.dtype)
        if sums.shape[2] > rows[3]:
            merged = overlay(filled(sums.shape, inf, sums.dtype, call.device), merged, [0, 0, 0])
        merged = reshape(merged, sums.shape)
    return result, merged, *[None] * len(others)


@rule(*[f"_scaled_dot_product_{name}_backward" for name in _KERNELS], empty="as None")
def attention_backward(call: RuleContext, *args: Any, **kwargs: Any) -> tuple[Node | None, ...]:
    named = _named(call, args, kwargs)
    require(named["logsumexp"])
    kernel, layouts = _Attention(call, named), [each for each in call.results if each]
    outputs = [
        JointResult(axes, (), layout.dtype) if axes is _PAIRS else
        JointResult(axes, layout.shape[3:], kernel.dtype)
        for axes, layout in zip((_QUERIES, _KEYS, _KEYS, _PAIRS), layouts)
    ]  # fmt: skip
    nodes = jointly(
        partial(kernel.backward, outputs), kernel.domain, outputs, *kernel.inputs(named),
        order=(0, 1, 4, 2, 3),  # Keys stay while the queries pass, since they have two sums.
        flops=2.5 * kernel.flops, temporaries=2.5, is_pairwise=True,
    )  # fmt: skip
    nodes[-1].is_row_major = len(nodes) > 3  # the mask's gradient
    grads = [cast(reshape(node, each.shape), each.dtype) for node, each in zip(nodes, layouts)]
    return *grads, *[None] * (len(call.results) - len(grads))
