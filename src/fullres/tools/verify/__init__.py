"""Compares a step under a budget with the same step in plain PyTorch.

`cli` (through `child`) or `api` makes the `runs`, of which one or two are `budgeted`. `record`
collects the tensors of each, and `compare` turns them into a `result`.
"""
