"""Which devices to use, and the memory and time that a model takes on them."""
