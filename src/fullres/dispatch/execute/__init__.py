"""The ways to run one call: at once, or later in tiles."""
