"""TensorFlow's private API, and the types, attributes and values that the other folders use."""
