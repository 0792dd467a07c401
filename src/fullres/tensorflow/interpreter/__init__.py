"""Runs graphs and single ops, in the engine or with TensorFlow's own kernels."""
