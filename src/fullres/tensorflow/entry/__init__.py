"""Where TensorFlow's calls arrive: the hooks, and the choice of who runs each call."""
