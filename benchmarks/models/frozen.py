"""The fork server imports this last. Collections in its children then skip the libraries."""

import gc

gc.freeze()
