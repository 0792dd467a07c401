"""A budget's engine, which takes each op and chooses its way."""
