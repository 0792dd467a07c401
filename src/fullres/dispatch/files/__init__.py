"""Tensors that stay in their files, outside a budget and between processes."""
