"""Runs the large ops of unedited TensorFlow programs inside a budget."""
