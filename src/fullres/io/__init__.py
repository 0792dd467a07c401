"""`imread` and `imwrite`, with one module for each format."""
