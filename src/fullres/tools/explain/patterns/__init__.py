"""The messages that frameworks and systems print. Importing a module registers its messages."""

# ruff: noqa: F401
from . import generic, gpu_libraries, host, pytorch, sizes, tensorflow, unknown, workers, xla
