"""When ops run whole or in tiles, and how a GPU step is traced and follows its plan."""
