"""The ways to run a step. fullres runs the plain one, unedited."""

from .offload import Offloaded
from .planners import Rockmate, Torchtune
from .pytorch import ChannelsLast, Checkpointed, Compiled, KeptPages, Plain, SavedOnCpu, Unsuitable
from .streaming import Streamed

__all__ = ["CARD_PEERS", "PEERS", "Unsuitable"]

PEERS = {
    "plain": Plain,
    "channels-last": ChannelsLast,
    "kept-pages": KeptPages,
    "checkpoints": Checkpointed,
    "offload": Offloaded,
    "lightstream": Streamed,
    "compile": Compiled,
}
CARD_PEERS = {
    "checkpoints": Checkpointed,
    "save_on_cpu": SavedOnCpu,
    "torchtune": Torchtune,
    "rockmate": Rockmate,
}
