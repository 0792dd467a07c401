"""One writer per format. Each takes chunks in any order."""
