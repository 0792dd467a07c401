"""Gives PyTorch's caching allocator one large segment, so that it stops freeing memory.

Under a cap, a request that no cached segment can serve makes the allocator free its cache, and
each `cudaFree` waits for every stream. A step that is short of memory does that many times. Within
one segment, free blocks merge instead, and serve any size. Expandable segments would do the same,
but they do not exist on Windows.
"""

import re
from contextlib import suppress
from typing import Any

import torch

from ..memory.fragmentation import HeapBlock, HeapMap
from ..sizes import GIB, MIB

_MOST_ATTEMPTS = 4
_REQUEST = re.compile(r"Tried to allocate ([\d.]+) ([MG])iB")  # rounded to two decimals


class CudaHeap:
    def __init__(self, device: torch.device) -> None:
        self.device, self._attempts = device, 0
        self._frees = -1  # segments freed so far, at the last look

    def would_help(self, limit: int) -> bool:
        """Return whether the allocator has no large segment, and could use one."""
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        if self._attempts >= _MOST_ATTEMPTS or torch.cuda.get_allocator_backend() != "native":
            return False
        if (frees := stats["segment"]["large_pool"]["freed"]) == self._frees:
            return False
        self._frees = frees
        if stats["max_split_size"] > 0:  # the user has asked that large segments stay whole
            return False
        segments = self._segments()
        return segments is not None and all(2 * s["total_size"] < limit for s in segments)

    def reserve(self, limit: int) -> None:
        """Replace the cached segments by one, and leave room for those of small tensors."""
        self._attempts += 1
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_stats_as_nested_dict(self.device)["reserved_bytes"]
        small = reserved["small_pool"]["peak"] - reserved["small_pool"]["current"]
        size = limit - reserved["all"]["current"] - small - max(limit // 32, 16 * MIB)
        if 2 * size > limit:
            with suppress(torch.OutOfMemoryError):
                torch.empty(size, dtype=torch.uint8, device=self.device)

    def retries(self) -> int:
        return int(torch.cuda.memory_stats_as_nested_dict(self.device)["num_alloc_retries"])

    def is_stranded(self, limit: int) -> bool:
        """Return whether `reserve` has run, or the segments that are in use exceed the limit."""
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        in_use = [stats[f"{kind}_bytes"]["all"]["current"] for kind in ("active", "inactive_split")]
        return self._attempts > 0 or sum(in_use) > limit

    def release(self) -> None:
        self._attempts = 0
        torch.cuda.empty_cache()

    def map(self, oom_message: str, limit: int) -> HeapMap | None:
        """Return the layout of the large segments, if the message is that of a large request."""
        request = _REQUEST.search(oom_message)
        native = torch.cuda.get_allocator_backend() == "native"
        if request is None or not native or (segments := self._segments()) is None:
            return None
        amount = float(request[1])
        nbytes = amount * MIB if request[2] == "M" else (amount + 0.005) * GIB
        large = [segment for segment in segments if segment["segment_type"] == "large"]
        reserved = sum([segment["total_size"] for segment in segments])
        return HeapMap(int(nbytes), [_blocks(segment) for segment in large], limit - reserved)

    def _segments(self) -> list[dict[str, Any]] | None:
        """Return the device's segments, unless some belong to other streams or can expand."""
        stream = torch.cuda.current_stream(self.device).cuda_stream
        segments = [s for s in torch.cuda.memory_snapshot() if s["device"] == self.device.index]
        is_simple = all(s["stream"] == stream and not s["is_expandable"] for s in segments)
        return segments if is_simple else None


def _blocks(segment: dict[str, Any]) -> list[HeapBlock]:
    blocks, address = [], segment["address"]
    for block in segment["blocks"]:
        blocks.append(HeapBlock(address, block["size"], block["state"] == "inactive"))
        address += block["size"]
    return blocks
