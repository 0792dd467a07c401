"""Markdown tables, and the places that a page keeps for them."""


def row(*cells):
    return f"| {' | '.join(cells)} |"


def header(*titles):
    return f"{row(*titles)}\n|{'---|' * len(titles)}"


def markers(name="results"):
    """Return the comments between which a page keeps the generated text of that name."""
    return f"<!-- {name}: begin -->", f"<!-- {name}: end -->"


def has_markers(path, name="results"):
    begin, end = markers(name)
    return end in path.read_text("utf-8").partition(begin)[2]


def put_between_markers(path, body, name="results"):
    begin, end = markers(name)
    before, _, rest = path.read_text("utf-8").partition(begin)
    path.write_text(f"{before}{begin}\n\n{body}\n\n{end}{rest.partition(end)[2]}", "utf-8")
