"""PyTorch's private names and global state."""
