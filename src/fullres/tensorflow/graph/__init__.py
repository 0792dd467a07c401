"""Reads TensorFlow's graphs, rewrites them, and orders their ops. Nothing here runs one."""
