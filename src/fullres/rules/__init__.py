"""Per op family: which input box an output box needs, and how to compute it.

A rule turns one ATen call into values with recipes. It knows no budget and touches no store.
Importing a family registers its rules.
"""

from . import (  # noqa: F401
    attention,
    contract,
    convolution,
    gather,
    layout,
    losses,
    masks,
    normalise,
    patches,
    pointwise,
    pooling,
    ranking,
    reduce,
    resample,
    sync_norm,
)
