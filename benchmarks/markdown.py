"""Markdown tables."""


def row(*cells):
    return f"| {' | '.join(cells)} |"


def header(*titles):
    return f"{row(*titles)}\n|{'---|' * len(titles)}"
