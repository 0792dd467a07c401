"""When ops run untiled or in tiles, and how a GPU step is traced and follows its plan."""
