"""Swaps whole storages out and in, or drops and recomputes them."""
