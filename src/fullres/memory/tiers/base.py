"""What the pool asks of the store to which it spills."""

from typing import Any, Protocol

from torch import Tensor


class Transfer(Protocol):
    def done(self) -> bool: ...

    def wait(self) -> None:
        """Order all later work after the copy. Until then its tensor must stay allocated."""


class BackingStore(Protocol):
    @property
    def bytes_per_second(self) -> float: ...

    @property
    def capacity(self) -> int:
        """The bytes that it can still take at its full speed."""

    @property
    def size(self) -> int:
        """The bytes that it has taken from the system, which is the most that it has held."""

    def delay(self, nbytes: int) -> float:
        """Return the seconds for which writing that much would hold up the caller."""

    def prepare(self, nbytes: int, seconds: float) -> None:
        """Use up to that much idle time to get ready to hold that much."""

    def write(self, data: Tensor) -> tuple[Any, Transfer]:
        """Start to copy out a flat tensor of bytes, and return a handle for `read` and `free`."""

    def read(self, handle: Any, into: Tensor) -> Transfer: ...

    def read_to_host(self, handle: Any, into: Tensor) -> None:
        """Fill a flat tensor of bytes on the host, with no use of the device's memory."""

    def expect(self, handle: Any) -> None:
        """Note that these bytes will be read soon. This takes none of the budget's memory."""

    def free(self, handle: Any) -> None: ...

    def unpin(self) -> bool:
        """Give up some pinned memory for the program's own use, and say whether there was any."""

    def close(self) -> None: ...
