"""The front end for TensorFlow, which keeps the program while the engine runs its large ops.

Only `patch` and `ops` may be imported before the program has imported TensorFlow itself.
"""
