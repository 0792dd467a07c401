"""The planner's constants that matter most on a GPU. They change cost and never values."""

from dataclasses import dataclass


@dataclass(slots=True)
class Tuning:
    """Holds the constants that `benchmarks.gpu` sweeps. Change them only outside a budget."""

    # Shares of the capacity. Where some ops are tiled, their large neighbours had better be too,
    # since each change between tiles and an untiled tensor copies it and evicts others for it.
    untiled_op_share: float = 4 / 5  # the most for all the tensors of an untiled op
    untiled_tensor_share: float = 0.45  # the most for one of them, in a step that needs no tiles
    beside_tiles_share: float = 1 / 4  # and in a step that does

    tile_share: float = 1 / 32  # of the budget, for one tile
    prefetched_tiles: float = 2  # how far H2D copies run ahead of the tile that needs them
    copy_margin: float = 1.2  # a planned copy is given this many times its expected time
    longest_recipe: int = 12  # the most ops that are replayed to recompute one storage


TUNING = Tuning()
