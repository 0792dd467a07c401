"""Talks to people: the Python API, the command and reports."""
