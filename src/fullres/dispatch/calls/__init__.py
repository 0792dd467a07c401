"""What is known of an op and its results before it runs."""
