"""The errors that need no PyTorch. `BudgetError` does, and lives in `memory.oom`."""

CLOSED_PIPE = 141  # the exit status, as a shell reports SIGPIPE


class FullresError(Exception):
    """Base class of every error that fullres raises."""


class SpillError(FullresError):
    """Data could not be written to, or read back from, host memory or the spill folder."""


class UsageError(FullresError, ValueError):
    """An argument cannot be used. The message names it and says what would do."""


class ImageFileError(FullresError, OSError):
    """An image cannot be read or written. The message names its file."""


class MissingFileError(ImageFileError, FileNotFoundError):
    """There is no file of that name."""


class OccupiedPathError(ImageFileError, FileExistsError):
    """Writing there would destroy more than one image. The message says what is there."""


class ReadOnlyFileError(ImageFileError, PermissionError):
    """The file that is to be replaced may not be written to."""


class MissingReaderError(FullresError, ImportError):
    """A format's library is not installed. The message has the command that installs it."""
