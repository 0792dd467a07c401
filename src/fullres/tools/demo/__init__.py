"""`fullres demo` trains the same network with and without a budget, and compares the two.

`cli` reads the `image`, and hands one `job` for each way to a `worker` process, which trains the
`model` and measures its `peak`. `render` compares the results.
"""
