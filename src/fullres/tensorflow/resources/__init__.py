"""What TensorFlow and the engine share: the GPU, host memory and the input pipeline."""
