"""Makes host tensors that live in a file, for values that need an address and do not fit."""

import mmap
import os
import sys
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ...errors import SpillError
from ...sizes import format_size
from .spill_dir import SpillDir


def mapped_bytes(
    folder: SpillDir, nbytes: int, writers: Iterable[Callable[[Tensor], None]]
) -> Tensor:
    """Return a flat, file-backed tensor of bytes, of which each writer has filled a part."""
    with folder.new_file() as file:
        try:
            if sys.platform == "linux":
                os.posix_fallocate(file.fileno(), 0, nbytes)  # A full disk would be a bus error.
            else:
                file.truncate(nbytes)
        except OSError as error:
            raise SpillError(
                f"Cannot keep a tensor of {format_size(nbytes)} in the spill folder "
                f"{folder.path}: {error.strerror}. Free some space, or name another spill_dir "
                "(--spill-dir)."
            ) from error
        for write in writers:
            # Each part gets its own mapping, whose end takes its pages out of resident memory.
            write(torch.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype=torch.uint8))
        private = mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(private, dtype=torch.uint8)
