"""Tests, benchmarks and a sweep of the planner's constants on a GPU, in one JSON file.

command -> tests, steps, sweep, models (one process per job) -> JSON -> tables
"""
