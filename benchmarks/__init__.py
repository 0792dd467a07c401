"""Time against memory. `docs/performance.md` has the method.

gpu, compare -> one process per side (trial -> side: workloads, peers) -> table, plot
"""
