"""Several models of one architecture made into one, without holding any of them in memory."""
