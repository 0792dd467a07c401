"""The ways to run a step. fullres runs the plain one, unedited."""

from .offload import Offloaded
from .pytorch import ChannelsLast, Checkpointed, Compiled, KeptPages, Plain, SavedOnCpu, Unsuitable
from .streaming import Streamed
from .torchtune import Torchtune

__all__ = ["GPU_PEERS", "PEERS", "Unsuitable"]

PEERS = {
    "plain": Plain,
    "channels-last": ChannelsLast,
    "kept-pages": KeptPages,
    "checkpoints": Checkpointed,
    "offload": Offloaded,
    "lightstream": Streamed,
    "compile": Compiled,
}
GPU_PEERS = {
    "checkpoints": Checkpointed,
    "save_on_cpu": SavedOnCpu,
    "torchtune": Torchtune,
}
